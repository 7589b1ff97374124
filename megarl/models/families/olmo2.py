"""OLMo 2 has its norms after attention and the MLP, not before, and a QK norm across heads."""

from typing import Any

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import (
    ATTENTION,
    DENSE_MLP,
    OUTPUT_NORMS,
    ParamMapping,
    ShardKind,
)

WIDE_QK_NORMS = tuple(
    ParamMapping(
        f"self_attention.core_attention.{x}_norm",
        ShardKind.ROWS,
        {f"self_attn.{x}_norm.weight": (width,)},
    )
    for x, width in (("q", "query_width"), ("k", "kv_width"))
)


@register
class Olmo2(Family):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec(
            (*ATTENTION, *WIDE_QK_NORMS, *DENSE_MLP, *OUTPUT_NORMS),
            has_wide_qk_norm=True,
            has_input_norms=False,
            has_output_norms=True,
        )
