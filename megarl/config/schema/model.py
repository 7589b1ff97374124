"""The keys under `model`."""

from dataclasses import dataclass, field
from typing import Any

from megarl.config.schema.fields import limited


@dataclass
class LoraConfig:
    rank: int = limited(0, at_least=0)
    """of the [adapters](models.md#lora). 0 trains all weights"""
    alpha: float = limited(32.0, above=0)
    """an adapter's output is scaled by this over the rank"""
    experts: bool = False
    """in a model with routed experts, those get adapters too"""
    adapter: str | None = None
    """the folder of a PEFT adapter to start from. It sets the three keys above.
    Layers that it leaves out get new adapters, and the KL reference is the model without any"""


@dataclass
class VisionConfig:
    enabled: bool | None = None
    """load the model's [vision tower](images.md). Unset: if it has one, and images may come"""
    train: bool = False
    """train the tower and its projector too"""
    min_pixels: int | None = limited(None, at_least=1)
    """Qwen's models scale a smaller image up to this area. Unset: as the model's processor says"""
    max_pixels: int | None = limited(None, at_least=1)
    """and a larger one down to this"""
    split: bool | None = None
    """SmolVLM also reads an image in tiles, at up to 17 times the cost. Unset: likewise"""
    optional: bool = False
    """`train` gives way where there is no tower, or with LoRA. verl's keys turn this on"""


@dataclass
class ModelConfig:
    path: str = ""
    """Hugging Face name or folder; see [models](models.md). Required"""
    dtype: str = limited("auto", one_of=("auto", "float32", "bfloat16"))
    """`float32` or `bfloat16` (with float32 masters). `auto`: bfloat16 on GPU, float32 on CPU"""
    overrides: dict[str, Any] = field(default_factory=dict)
    """changes to its `config.json`, as in `model.overrides.max_position_embeddings=32768`"""
    lora: LoraConfig = field(default_factory=LoraConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)
