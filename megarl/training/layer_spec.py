"""Tells Megatron which modules make up a layer."""

from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megarl.training.layers import PackedAttention, RMSNorm, SwiGlu


class _Torch(LocalSpecProvider):
    def activation_func(self) -> Any:
        return SwiGlu


class _TransformerEngine(_Torch):
    """Its unfused layers, whose parameters have the same shapes as Megatron's own.

    Not its attention: where that has no fused kernel, it takes a segment's keys to be as many as
    its queries, which would silently drop a shared prompt.
    """

    def column_parallel_linear(self) -> Any:
        return transformer_engine.TEColumnParallelLinear

    def row_parallel_linear(self) -> Any:
        return transformer_engine.TERowParallelLinear

    def grouped_mlp_modules(self, *options: Any) -> Any:
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        return TESpecProvider.grouped_mlp_modules(self, *options)


def block_spec(config: TransformerConfig, layers: int, with_te: bool) -> Any:
    backend = _TransformerEngine() if with_te else _Torch()
    norm = transformer_engine.TENorm if with_te else RMSNorm
    layer = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    layer.submodules.mlp = gpt_layer_specs.get_mlp_module_spec_for_backend(
        backend, config.num_moe_experts, moe_grouped_gemm=with_te, use_te_activation_func=True
    )
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    attention.linear_qkv = backend.column_parallel_linear()
    attention.linear_proj = backend.row_parallel_linear()
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    return TransformerBlockSubmodules(layer_specs=[layer] * layers, layer_norm=norm)
