"""Gemma 3 has four norms a layer, GELU, and sliding windows with a RoPE of their own."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import (
    ATTENTION,
    DENSE_MLP,
    NORMS,
    OUTPUT_NORMS,
    QK_NORMS,
    norm,
)

INPUT_NORMS = (NORMS[0], norm("pre_mlp_layernorm", "pre_feedforward_layernorm"))


@register
class Gemma3(Family):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    }
    rope_types = ("default", "linear")
    rotary = "gemma3.Gemma3RotaryEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        kind = hf.layer_types[index]
        return LayerSpec(
            (*ATTENTION, *QK_NORMS, *DENSE_MLP, *INPUT_NORMS, *OUTPUT_NORMS),
            window=hf.sliding_window if kind == "sliding_attention" else None,
            rope=sorted(set(hf.layer_types)).index(kind),
            scale=hf.query_pre_attn_scalar**-0.5,
            activation="geglu",
            has_output_norms=True,
        )

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return super().megatron_options(hf) | {
            "qk_layernorm": True,
            "layernorm_zero_centered_gamma": True,
        }

    def scales(self, hf: Any) -> tuple[float, float]:
        return math.sqrt(hf.hidden_size), 1.0

    def ropes(self, hf: Any) -> list[tuple[torch.Tensor, float]]:
        rotary = self._rotary(hf)
        return [
            (getattr(rotary, f"{kind}_inv_freq"), getattr(rotary, f"{kind}_attention_scaling"))
            for kind in sorted(set(hf.layer_types))
        ]


@register
class Gemma3WithTower(Gemma3):
    """Supports Gemma 3 from 4B on, which ships with a vision tower. Only the text model trains."""

    model_type = "gemma3"
    architecture = "Gemma3ForConditionalGeneration"
    text_architecture = Gemma3.architecture
    prefixes: ClassVar[Mapping[str, str]] = {"": "language_model."}

    def is_carried(self, hf: Any, name: str) -> bool:
        return name.startswith(("vision_tower.", "multi_modal_projector."))
