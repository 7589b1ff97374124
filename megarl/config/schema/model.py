"""Defines the config keys under `model`: which model is trained, in what precision, and how."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.fields import Condition

WITH_LORA = Condition(
    "model.lora.rank", lambda config: config.model.lora.rank or config.model.lora.adapter
)


@dataclass
class LoraConfig:
    """The keys under `model.lora` train low-rank adapters in place of the model's weights."""

    rank: NonNegativeInt = 0
    """the rank of the [LoRA adapters](models.md#lora). 0 trains all weights"""
    alpha: Annotated[PositiveFloat, WITH_LORA] = 32.0
    """an adapter's output is multiplied by alpha / rank"""
    experts: Annotated[bool, WITH_LORA] = False
    """also give adapters to the routed experts, if the model has any"""
    adapter: str | None = None
    """the folder of a PEFT adapter to start from. It sets `rank`, `alpha` and `experts`.
    Layers that it leaves out get new adapters. The KL reference is the model with this adapter"""


@dataclass
class VisionConfig:
    """The keys under `model.vision` say whether a model reads images, and at what size."""

    enabled: bool | None = None
    """load the model's [vision tower](images.md). Unset: if it has one, and images may come"""
    train: bool = False
    """also train the vision tower and its projector"""
    min_pixels: PositiveInt | None = None
    """Qwen's models scale a smaller image up to this area. Unset: as the model's processor says"""
    max_pixels: PositiveInt | None = None
    """Qwen's models scale a larger image down to this area. Unset: as the processor says"""
    split: bool | None = None
    """SmolVLM also reads an image in tiles, at up to 17 times the cost.
    Unset: as the processor says"""
    optional: bool = False
    """ignore `train` if there is no tower, or with LoRA. verl's keys turn this on"""


@dataclass
class ModelConfig:
    """The keys under `model` name the model that the run starts from."""

    path: str = ""
    """the model's Hugging Face name or folder; see [models](models.md). Required"""
    implementation: Literal["auto", "megatron", "transformers"] = "auto"
    """whose layers are trained. `transformers` runs [any of its causal models](fallback.md), under
    data parallel alone. `auto`: `megatron` if megarl has the family, else `transformers`"""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16` (with float32 masters). `auto`: bfloat16 on GPU, float32 on CPU"""
    overrides: dict[str, Any] = field(default_factory=dict)
    """changes to `config.json`, as in `model.overrides.max_position_embeddings=32768`"""
    lora: LoraConfig = field(default_factory=LoraConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
