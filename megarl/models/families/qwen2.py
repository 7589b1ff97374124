"""Qwen2 and Qwen2.5 are Llama with biases on the query, key and value projections."""

from typing import Any

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import ATTENTION, DENSE_MLP, NORMS, QKV_BIAS


@register
class Qwen2(Family):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec((QKV_BIAS, *ATTENTION, *DENSE_MLP, *NORMS))

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return super().megatron_options(hf) | {"add_qkv_bias": True}
