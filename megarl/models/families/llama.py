"""Llama 2, Llama 3 and SmolLM2 are the plain decoder from which the other families differ."""

from typing import Any

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import ATTENTION, DENSE_MLP, NORMS


@register
class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec((*ATTENTION, *DENSE_MLP, *NORMS))
