"""Qwen3-Next has the layers of Qwen3.5 with experts, and stores their tensors in another way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from megarl.models.families.base import LayerSpec, Routing, Stacked, register
from megarl.models.families.mappings import ParamMapping, ShardKind
from megarl.models.families.qwen3_5 import DELTA_NET, Qwen35Moe

_KEYS = "linear_key_width"
_VALUES = "linear_value_width"
_HEADS = "linear_value_heads"
# For each key head, the first has its query, key, values and gates, and the second its value heads'
# writing strengths and steps.
DELTA_NET_INPUT = ParamMapping(
    DELTA_NET[0].megatron,
    ShardKind.SORTED_ROWS,
    {
        "linear_attn.in_proj_qkvz.weight": ((_KEYS, _KEYS, _VALUES, _VALUES), "hidden"),
        "linear_attn.in_proj_ba.weight": ((_HEADS, _HEADS), "hidden"),
    },
    heads="linear_key_heads",
)


@register
class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        **Qwen35Moe.fixed_settings,
        "decoder_sparse_step": 1,
        "layer_scale": False,
        "use_sliding_window": False,
    }
    rotary = "qwen3_next.Qwen3NextRotaryEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        layer = super().layer(hf, index)
        mappings = (DELTA_NET_INPUT if each is DELTA_NET[0] else each for each in layer.mappings)
        return replace(layer, mappings=tuple(mappings))

    def refusal(self, hf: Any) -> str | None:
        return None if hf.num_experts else "num_experts must be at least 1"

    def routing(self, hf: Any) -> Routing:
        return Routing(normalises=hf.norm_topk_prob)

    def stacked(self, name: str) -> Stacked | None:
        return None
