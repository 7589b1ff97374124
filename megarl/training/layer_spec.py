"""Builds Megatron's layer specs: the modules that make up each decoder layer."""

import pkgutil
from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megarl.compat import megatron_moe
from megarl.models.families import LayerSpec
from megarl.models.spec import ModelSpec
from megarl.training.attention import PackedAttention
from megarl.training.grouped_gemm import GroupedExperts
from megarl.training.layers import ACTIVATIONS, RMSNorm


class _Torch(LocalSpecProvider):
    """Provides Megatron's own parallel layers, which need only torch."""

    def __init__(self, activation: str) -> None:
        self._activation = ACTIVATIONS[activation]

    def activation_func(self) -> Any:
        return self._activation


class _TransformerEngine(_Torch):
    """Provides Transformer Engine's unfused layers, whose parameters are shaped like Megatron's.

    Its attention is not used. Without a fused kernel it assumes as many keys as queries, which
    would silently drop a shared prefix.
    """

    def column_parallel_linear(self) -> Any:
        return transformer_engine.TEColumnParallelLinear

    def row_parallel_linear(self) -> Any:
        return transformer_engine.TERowParallelLinear

    def grouped_mlp_modules(self, *options: Any) -> Any:
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        return TESpecProvider.grouped_mlp_modules(self, *options)


def block_spec(
    spec: ModelSpec, config: TransformerConfig, indices: range, with_te: bool, is_grouped: bool
) -> Any:
    """Return Megatron's spec of a pipeline stage that holds the layers with these indices.

    Args:
        with_te: takes the linear layers and norms from Transformer Engine.
        is_grouped: computes a layer's experts in grouped matrix products.
    """
    if spec.experts:
        megatron_moe.define_router_gemm()
    norm = transformer_engine.TENorm if with_te else RMSNorm
    provider = _TransformerEngine if with_te else _Torch
    layers = []
    for index in indices:
        layer = spec.layer_specs[index]
        backend = provider(layer.activation)
        built = _layer_spec(spec, config, layer, backend, norm, is_grouped)
        if spec.family.layer_module:
            built.module = pkgutil.resolve_name(spec.family.layer_module)
            ends_stage = index == indices[-1] and index < spec.layers - 1
            built.params = {"spec": spec, "index": index, "ends_stage": ends_stage}
        layers.append(built)
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=norm)


def _layer_spec(
    spec: ModelSpec,
    config: TransformerConfig,
    layer: LayerSpec,
    backend: _Torch,
    norm: type,
    is_grouped: bool,
) -> Any:
    """Start from Megatron's spec of a Llama layer, and put in the modules that this layer has."""
    result = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
    modules = result.submodules
    input_norm = norm if layer.has_input_norms else IdentityOp
    modules.input_layernorm = input_norm
    modules.pre_mlp_layernorm = input_norm
    experts = spec.experts if layer.expert else None
    is_plain = layer.activation == "swiglu" and not config.add_bias_linear
    te_grouped = is_grouped and is_plain and isinstance(backend, _TransformerEngine)
    modules.mlp = gpt_layer_specs.get_mlp_module_spec_for_backend(
        backend, experts, moe_grouped_gemm=te_grouped, use_te_activation_func=True
    )
    if experts and is_grouped and not te_grouped:
        grouped = ModuleSpec(GroupedExperts, {"activation": layer.activation})
        megatron_moe.submodules_of(modules.mlp).experts = grouped

    mixer = layer.mixer.module
    if mixer is None:
        attention = modules.self_attention.submodules
        attention.core_attention = ModuleSpec(PackedAttention, {"layer": layer})
        attention.linear_qkv = backend.column_parallel_linear()
        attention.linear_proj = backend.row_parallel_linear()
        if config.qk_layernorm:
            attention.q_layernorm = norm
            attention.k_layernorm = norm
    else:
        module = pkgutil.resolve_name(mixer) if isinstance(mixer, str) else mixer
        modules.self_attention = ModuleSpec(module, {"spec": spec, "backend": backend})
    return result


def shape_residuals(built: Any, layer: LayerSpec) -> None:
    """Normalise or scale what a built layer's attention and MLP add to the residual stream."""
    config = built.config

    def add_hooks(block: Any, norm_name: str) -> None:
        if layer.has_output_norms:
            norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
            built.add_module(norm_name, norm)
            block.register_forward_hook(lambda _, __, result: (norm(result[0]), None))
        scale = layer.residual_scale
        if scale != 1:
            block.register_forward_hook(lambda _, __, result: (result[0] * scale, None))

    add_hooks(built.self_attention, "attention_output_norm")
    add_hooks(built.mlp, "mlp_output_norm")
