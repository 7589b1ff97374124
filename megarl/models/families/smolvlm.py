"""SmolVLM and Idefics 3 are a Llama behind a SigLIP vision tower."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megarl.models.families.base import register
from megarl.models.families.llama import Llama
from megarl.models.towers import PREFIX, Idefics3Tower


@register
class Idefics3(Llama):
    model_type = "idefics3"
    architecture = "Idefics3ForConditionalGeneration"
    text_architecture = Llama.architecture
    prefixes: ClassVar[Mapping[str, str]] = {"model.": "model.text_model.", PREFIX: "model."}
    tower = Idefics3Tower
    tower_names = ("model.vision_model.", "model.connector.")

    def refusal(self, hf: Any) -> str | None:
        if hf.model_type != Llama.model_type:
            return f"its text model is a {hf.model_type}, and only llama is supported"
        return None


@register
class SmolVlm2(Idefics3):
    model_type = "smolvlm"
    architecture = "SmolVLMForConditionalGeneration"
