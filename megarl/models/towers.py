"""Wraps transformers' own vision towers, with their projectors and image processors."""

import copy
import importlib
import math
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from megarl import images
from megarl.config.schema.model import VisionConfig
from megarl.utils.errors import UserError

PREFIX = "tower."  # of its tensors' names in megarl
Grid = tuple[int, int]
Pixels = dict[str, torch.Tensor]


def has_processor(folder: Path) -> bool:
    return any((folder / f"{kind}processor_config.json").exists() for kind in ("pre", ""))


class Tower(ABC):
    """Turns an image into tokens, pixels and features, as one kind of vision-language model does.

    Attributes:
        config: transformers' config of the whole model.
        token: the id of the tokens whose embeddings the image's features replace.
    """

    keys: ClassVar[tuple[str, ...]]  # those of `model.vision` that set an image's size
    has_three_axes: ClassVar[bool] = False  # RoPE gives an image's tokens a row and a column
    extra_levels = 0  # further features, each added to the output of one of the first layers

    def __init__(self, folder: Path, config: Any, options: VisionConfig) -> None:
        self.folder = folder
        self.config = config
        self.options = options
        self.token: int = config.image_token_id
        for key in ("min_pixels", "max_pixels", "split"):
            if getattr(options, key) is not None and key not in self.keys:
                own = " and ".join(f"model.vision.{key}" for key in self.keys)
                raise UserError(f"model.vision.{key} is not for this model, which has {own}")

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoImageProcessor

        try:
            processor = AutoImageProcessor.from_pretrained(self.folder)
        except Exception as error:  # its validators raise many kinds
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"model.path: cannot load the image processor: {reason}") from None
        if not processor.do_resize:
            raise UserError("model.path: an image processor with do_resize=false is not supported")
        self._configure(processor)
        return processor

    @property
    def processor_settings(self) -> dict[str, Any]:
        """Return the image processor's size settings that `model.vision` can change, for vLLM."""
        if "split" in self.keys:
            return {"do_image_splitting": self.processor.do_image_splitting}
        size = self.processor.size
        return {"size": {"shortest_edge": size.shortest_edge, "longest_edge": size.longest_edge}}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with torch.device("meta"):
            named = self.build(torch.float32).named_parameters()
        return {PREFIX + name: tuple(parameter.shape) for name, parameter in named}

    def build(self, dtype: torch.dtype) -> torch.nn.Module:
        """Build the vision tower's modules, with weights not yet loaded. Buffers stay float32."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            modules = torch.nn.ModuleDict(self._modules(copy.deepcopy(self.config)))
        for parameter in modules.parameters():
            parameter.data = parameter.data.to(dtype)
        return modules.eval()

    def pixels(self, source: str, digest: str) -> Pixels:
        """Decode one image, and return the tensors that the model's image processor makes of it."""
        with images.naming_the_place("data"):
            image = images.decoded(source, digest)
        return dict(self.processor(images=[[image]], return_tensors="pt"))

    def _class(self, name: str) -> Any:
        kind = self.config.model_type
        return getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)

    @abstractmethod
    def _configure(self, processor: Any) -> None:
        """Set the image processor's sizes from the keys of `model.vision`."""

    @abstractmethod
    def _modules(self, config: Any) -> dict[str, torch.nn.Module]:
        """Build the vision tower and its projector, under their names in transformers' model."""

    @abstractmethod
    def block(self, height: int, width: int, tokenizer: Any) -> tuple[list[int], Grid]:
        """Return the tokens that stand for an image of this size, and their rows and columns."""

    @abstractmethod
    def features(self, modules: Any, pixels: Pixels) -> torch.Tensor:
        """Encode one image into a vector for each token, [tokens, (1 + levels) * hidden]."""


class QwenTower(Tower):
    """Reads images as Qwen2.5-VL, Qwen3-VL and Qwen3.5 do: a token for each 2 x 2 patches."""

    keys = ("min_pixels", "max_pixels")
    has_three_axes = True
    _CLASSES: ClassVar[dict[str, str]] = {
        "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
        "qwen3_vl": "Qwen3VLVisionModel",
        "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
        "qwen3_5": "Qwen3_5VisionModel",
        "qwen3_5_moe": "Qwen3_5MoeVisionModel",
    }

    def __init__(self, folder: Path, config: Any, options: VisionConfig) -> None:
        super().__init__(folder, config, options)
        if config.model_type.startswith("qwen3_vl"):  # DeepStack (Meng et al., 2024)
            levels = len(config.vision_config.deepstack_visual_indexes)
            self.extra_levels = min(levels, config.text_config.num_hidden_layers)

    def _configure(self, processor: Any) -> None:
        least = self.options.min_pixels
        most = self.options.max_pixels
        size = processor.size
        if least and most and least > most:
            raise UserError("model.vision.min_pixels is more than model.vision.max_pixels")
        size.longest_edge = most or max(size.longest_edge, least or 0)  # both are areas
        size.shortest_edge = least or min(size.shortest_edge, size.longest_edge)

    def _modules(self, config: Any) -> dict[str, torch.nn.Module]:
        tower = self._class(self._CLASSES[config.model_type])
        return {"visual": tower._from_config(config.vision_config, dtype=torch.float32)}

    def block(self, height: int, width: int, tokenizer: Any) -> tuple[list[int], Grid]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        side = self.processor.patch_size * self.processor.merge_size
        size = self.processor.size
        try:
            height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        except ValueError as error:
            raise images.BadImage(
                f"the model cannot read {width} x {height} pixels: {error}"
            ) from None
        grid = height // side, width // side
        return [self.token] * math.prod(grid), grid

    def features(self, modules: Any, pixels: Pixels) -> torch.Tensor:
        output = modules.visual(pixels["pixel_values"], grid_thw=pixels["image_grid_thw"])
        extra = output.deepstack_features[: self.extra_levels] if self.extra_levels else []
        return torch.cat([output.pooler_output, *extra], dim=1)


class Idefics3Tower(Tower):
    """Reads images as SmolVLM does: square tiles in rows, then the whole image as one more."""

    keys = ("split",)

    def _configure(self, processor: Any) -> None:
        if self.options.split is not None:
            processor.do_image_splitting = self.options.split

    def _modules(self, config: Any) -> dict[str, torch.nn.Module]:
        name = type(config).__name__.removesuffix("Config")
        tower = self._class(f"{name}VisionTransformer")
        return {
            "vision_model": tower._from_config(config.vision_config, dtype=torch.float32),
            "connector": self._class(f"{name}Connector")(config),
        }

    def block(self, height: int, width: int, tokenizer: Any) -> tuple[list[int], Grid]:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width)
        vision = self.config.vision_config
        tokens_per_side = vision.image_size // vision.patch_size // self.config.scale_factor
        tile = "<image>" * tokens_per_side**2
        edge = "<fake_token_around_image>"
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{edge}<row_{row}_col_{column}>{tile}"
            text += "\n"
        if rows:
            text += "\n"
        text += f"{edge}<global-img>{tile}{edge}"
        return tokenizer.encode(text, add_special_tokens=False), (rows, columns)

    def features(self, modules: Any, pixels: Pixels) -> torch.Tensor:
        tiles = pixels["pixel_values"][0]  # [tiles, 3, side, side]; none of them is padded
        hidden = modules.vision_model(pixel_values=tiles).last_hidden_state
        features: torch.Tensor = modules.connector(hidden).flatten(0, 1)
        return features
