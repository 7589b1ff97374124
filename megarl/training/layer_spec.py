"""Builds Megatron's layer specs: the modules that make up each decoder layer."""

from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megarl.compat import megatron_moe
from megarl.models.spec import ModelSpec
from megarl.training.layers import PackedAttention, RMSNorm, SwiGlu


class _Torch(LocalSpecProvider):
    """Megatron's own parallel layers, which need only torch."""

    def activation_func(self) -> Any:
        return SwiGlu


class _TransformerEngine(_Torch):
    """Transformer Engine's unfused layers, whose parameters have the shapes of Megatron's own.

    Its attention is not used. Without a fused kernel it assumes as many keys as queries, which
    would silently drop a shared prompt.
    """

    def column_parallel_linear(self) -> Any:
        return transformer_engine.TEColumnParallelLinear

    def row_parallel_linear(self) -> Any:
        return transformer_engine.TERowParallelLinear

    def grouped_mlp_modules(self, *options: Any) -> Any:
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        return TESpecProvider.grouped_mlp_modules(self, *options)


def block_spec(
    spec: ModelSpec, config: TransformerConfig, indices: range, with_te: bool, te_grouped: bool
) -> Any:
    """The spec of a pipeline stage that holds the layers with these indices.

    `te_grouped` asks for Transformer Engine's grouped GEMM in the layers with experts.
    """
    backend = _TransformerEngine() if with_te else _Torch()
    norm = transformer_engine.TENorm if with_te else RMSNorm
    if spec.experts:
        megatron_moe.define_router_gemm()

    def layer_spec(index: int) -> Any:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
        experts = spec.experts if spec.layer_specs[index].expert else None
        layer.submodules.mlp = gpt_layer_specs.get_mlp_module_spec_for_backend(
            backend, experts, moe_grouped_gemm=te_grouped, use_te_activation_func=True
        )
        attention = layer.submodules.self_attention.submodules
        attention.core_attention = PackedAttention
        attention.linear_qkv = backend.column_parallel_linear()
        attention.linear_proj = backend.row_parallel_linear()
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = norm
        layer.submodules = spec.family.replace_modules(
            spec.hf_config, index, layer.submodules, backend
        )
        return layer

    return TransformerBlockSubmodules(layer_specs=list(map(layer_spec, indices)), layer_norm=norm)
