"""GLM-4.5 has dense first layers, then routed experts and a shared one, with a sigmoid router."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from megarl.models.families.base import Family, LayerSpec, Routing, register
from megarl.models.families.mappings import (
    ATTENTION,
    DENSE_MLP,
    NORMS,
    QK_NORMS,
    QKV_BIAS,
    expert,
    gated_mlp,
    router,
)


@register
class Glm4Moe(Family):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
    rotary = "glm4_moe.Glm4MoeRotaryEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        bias = (QKV_BIAS,) if hf.attention_bias else ()
        norms = QK_NORMS if hf.use_qk_norm else ()
        return self.with_mlp(hf, index, LayerSpec((*bias, *ATTENTION, *norms)))

    def dense_layers(self, hf: Any) -> int:
        """Return how many of the first layers have no experts."""
        return int(hf.first_k_dense_replace)

    def with_mlp(self, hf: Any, index: int, attention: LayerSpec) -> LayerSpec:
        """Add an MLP to a layer's description: dense in the first layers, else with experts."""
        if index < self.dense_layers(hf):
            return replace(attention, mappings=(*attention.mappings, *NORMS, *DENSE_MLP))
        shared = gated_mlp("mlp.shared_experts", "mlp.shared_experts", "shared_ffn")
        return replace(
            attention,
            mappings=(*attention.mappings, *NORMS, router("mlp"), *shared),
            expert=expert("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
        )

    def sizes(self, hf: Any) -> dict[str, int]:
        if self.dense_layers(hf) >= hf.num_hidden_layers:
            return super().sizes(hf)
        return super().sizes(hf) | {
            "dense_ffn": hf.intermediate_size,
            "ffn": hf.moe_intermediate_size,
            "shared_ffn": hf.moe_intermediate_size * hf.n_shared_experts,
            "experts": hf.n_routed_experts,
            "experts_per_token": hf.num_experts_per_tok,
        }

    def refusal(self, hf: Any) -> str | None:
        return None if hf.n_shared_experts else "n_shared_experts must be at least 1"

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        options = {"add_qkv_bias": hf.attention_bias, "qk_layernorm": hf.use_qk_norm}
        return super().megatron_options(hf) | options

    def routing(self, hf: Any) -> Routing:
        return Routing(
            scores="sigmoid",
            normalises=hf.norm_topk_prob,
            scale=hf.routed_scaling_factor,
            groups=hf.n_group,
            chosen_groups=hf.topk_group,
            choice_bias="mlp.gate.e_score_correction_bias",
        )

    def is_carried(self, hf: Any, name: str) -> bool:
        # The layers for multi-token prediction are numbered after the last decoder layer.
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return bool(layer and int(layer[1]) >= hf.num_hidden_layers)
