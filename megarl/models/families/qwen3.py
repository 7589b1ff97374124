"""Qwen3 is Llama with an RMSNorm on each query and key head."""

from typing import Any

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import ATTENTION, DENSE_MLP, NORMS, QK_NORMS


@register
class Qwen3(Family):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec((*ATTENTION, *DENSE_MLP, *NORMS, *QK_NORMS))

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return super().megatron_options(hf) | {"qk_layernorm": True}
