"""Qwen3-MoE, such as Qwen3-30B-A3B, is Qwen3 with a mixture of experts in every layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megarl.models.families.base import LayerSpec, Routing, register
from megarl.models.families.mappings import ATTENTION, NORMS, QK_NORMS, expert, router
from megarl.models.families.qwen3 import Qwen3


@register
class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        **Qwen3.fixed_settings,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec(
            (*ATTENTION, *NORMS, *QK_NORMS, router("mlp")),
            expert("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
        )

    def sizes(self, hf: Any) -> dict[str, int]:
        return super().sizes(hf) | {
            "ffn": hf.moe_intermediate_size,
            "experts": hf.num_experts,
            "experts_per_token": hf.num_experts_per_tok,
        }

    def routing(self, hf: Any) -> Routing:
        return Routing(normalises=hf.norm_topk_prob)
