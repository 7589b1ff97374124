"""Mistral is a Llama whose context ends at its sliding window, if it has one."""

from typing import Any

from megarl.models.families.base import register
from megarl.models.families.llama import Llama


@register
class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def sizes(self, hf: Any) -> dict[str, int]:
        # Within the window, sliding attention is full attention.
        context = min(hf.max_position_embeddings, hf.sliding_window or hf.max_position_embeddings)
        return super().sizes(hf) | {"context": context}
