"""Qwen2.5-VL and Qwen3-VL are Qwen2 and Qwen3 behind a vision tower, with RoPE on three axes."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from megarl.models.families.base import register
from megarl.models.families.qwen2 import Qwen2
from megarl.models.families.qwen3 import Qwen3
from megarl.models.towers import PREFIX, QwenTower


def as_text_model(hf: Any, model_type: str) -> dict[str, Any]:
    """Return entries of config.json under which vLLM runs a Qwen-VL model as a plain text model.

    On text, RoPE's three axes have the same positions, so the result is the same.
    """
    rope = {k: v for k, v in hf.rope_parameters.items() if "mrope" not in k and k != "type"}
    return {"model_type": model_type, "rope_parameters": rope}


@register
class Qwen25Vl(Qwen2):
    model_type = "qwen2_5_vl"
    architecture = "Qwen2_5_VLForConditionalGeneration"
    text_architecture = Qwen2.architecture
    prefixes: ClassVar[Mapping[str, str]] = {"model.": "model.language_model.", PREFIX: "model."}
    tower = QwenTower
    tower_names = ("model.visual.",)
    rope_types = ("default", "mrope")  # two names for the same
    rotary = "qwen2_5_vl.Qwen2_5_VLRotaryEmbedding"

    def renamed(self, name: str) -> str:
        name = re.sub(r"^model\.(?!language_model\.|visual\.)", "model.language_model.", name)
        return re.sub(r"^visual\.", "model.visual.", name)

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        return as_text_model(hf, Qwen2.model_type)


@register
class Qwen3Vl(Qwen3):
    model_type = "qwen3_vl"
    architecture = "Qwen3VLForConditionalGeneration"
    text_architecture = Qwen3.architecture
    prefixes = Qwen25Vl.prefixes
    tower = QwenTower
    tower_names = ("model.visual.",)
    rope_types = ("default",)
    rotary = "qwen3_vl.Qwen3VLTextRotaryEmbedding"

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        return as_text_model(hf, Qwen3.model_type)
