"""Mixtral is Mistral with a mixture of experts in every layer."""

from typing import Any

from megarl.models.families.base import LayerSpec, register
from megarl.models.families.mappings import ATTENTION, NORMS, expert, router
from megarl.models.families.mistral import Mistral


@register
class Mixtral(Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec(
            (*ATTENTION, *NORMS, router("block_sparse_moe")),
            expert("block_sparse_moe", gate="w1", up="w3", down="w2"),
        )

    def sizes(self, hf: Any) -> dict[str, int]:
        return super().sizes(hf) | {
            "experts": hf.num_local_experts,
            "experts_per_token": hf.num_experts_per_tok,
        }
