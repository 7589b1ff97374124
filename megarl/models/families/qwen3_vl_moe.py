"""Qwen3-VL-MoE, such as Qwen3-VL-30B-A3B, is Qwen3-MoE behind Qwen3-VL's vision tower."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from megarl.models.families.base import Stacked, register, stacked_gated_mlp
from megarl.models.families.qwen3_moe import Qwen3Moe
from megarl.models.families.qwen_vl import Qwen3Vl, as_text_model


@register
class Qwen3VlMoe(Qwen3Moe):
    model_type = "qwen3_vl_moe"
    architecture = "Qwen3VLMoeForConditionalGeneration"
    text_architecture = Qwen3Moe.architecture
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        **Qwen3Moe.fixed_settings,
        "norm_topk_prob": True,
    }
    prefixes = Qwen3Vl.prefixes
    tower = Qwen3Vl.tower
    tower_names = Qwen3Vl.tower_names
    rope_types = Qwen3Vl.rope_types
    rotary = "qwen3_vl_moe.Qwen3VLMoeTextRotaryEmbedding"

    def read_config(self, folder: Path) -> Any:
        config = super().read_config(folder)
        config.text_config.norm_topk_prob = True  # transformers assumes it, and vLLM asks for it
        return config

    def refusal(self, hf: Any) -> str | None:
        return None if hf.num_experts else "num_experts must be at least 1"

    def stacked(self, name: str) -> Stacked | None:
        # They are transposed as published, and as vLLM wants them, but not from transformers 5.
        place = stacked_gated_mlp("mlp.experts", name)
        return place._replace(is_transposed=True, is_told_by_shape=True)

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        return as_text_model(hf, Qwen3Moe.model_type)
