"""Kimi K2 (Moonshot AI, 2025) is DeepSeek-V3's architecture under another `model_type`."""

from megarl.models.families.base import register
from megarl.models.families.deepseek_v3 import DeepseekV3


@register
class KimiK2(DeepseekV3):
    model_type = "kimi_k2"
    # transformers would load this type only by running the code in the model's folder.
    known_as = DeepseekV3.model_type
