"""Builds prompts with images in the form that vLLM takes.

vLLM's own processing is skipped, so the engine reads the same tokens and pixels as the trainer. An
image's digest is in the hashes of the prefix cache, and names its features.
"""

import torch
from vllm.inputs import MultiModalInput, mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig as Field
from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange

from megarl.models.towers import Pixels, Tower
from megarl.rollout.replica import Request
from megarl.types import PlacedImage

_KEPT_BYTES = 2**27  # of the latest pixels, for a group's other samples and an episode's next turn


class ImagePrompts:
    """Builds vLLM's multimodal input for a request, and caches preprocessed images."""

    def __init__(self, tower: Tower, dtype: torch.dtype) -> None:
        self._tower = tower
        self._dtype = dtype
        self._kept: dict[str, tuple[MultiModalKwargsItem, int]] = {}  # the oldest first

    def prompt(self, request: Request, cache_salt: str) -> MultiModalInput:
        items = [self._item(image) for image in request.images]
        ranges = []
        for image in request.images:
            run = torch.tensor(request.tokens[image.start : image.start + image.length])
            is_feature = run == self._tower.token
            mask = None if is_feature.all() else is_feature
            ranges.append(PlaceholderRange(image.start, image.length, mask))
        self._forget_oldest(at_least=len(items))
        return mm_input(
            request.tokens,
            MultiModalKwargsItems({"image": items}),
            {"image": [image.digest for image in request.images]},
            {"image": ranges},
            cache_salt=cache_salt,
        )

    def _forget_oldest(self, at_least: int) -> None:
        """Evict the oldest cached images until the rest fit the budget, but keep `at_least`."""
        total = sum(size for _, size in self._kept.values())
        while total > _KEPT_BYTES and len(self._kept) > at_least:
            _, size = self._kept.pop(next(iter(self._kept)))
            total -= size

    def _item(self, image: PlacedImage) -> MultiModalKwargsItem:
        found = self._kept.pop(image.digest, None)
        if found is None:
            pixels = self._tower.pixels(image.source, image.digest)
            pixels["pixel_values"] = pixels["pixel_values"].to(self._dtype)
            found = _as_item(pixels), sum(tensor.nbytes for tensor in pixels.values())
        self._kept[image.digest] = found
        return found[0]


def _as_item(pixels: Pixels) -> MultiModalKwargsItem:
    """Wrap an image's tensors in the fields that vLLM's own processor would have made."""
    if "image_grid_thw" in pixels:
        joined = {"pixel_values": pixels["pixel_values"]}
        counts = {"image_grid_thw": pixels["image_grid_thw"]}
    else:
        tiles = pixels["pixel_values"][0]
        everywhere = torch.ones_like(tiles[:, 0], dtype=torch.bool)
        joined = {"pixel_values": tiles, "pixel_attention_mask": everywhere}
        counts = {"num_patches": torch.tensor([len(tiles)])}
    size = torch.tensor([len(joined["pixel_values"])])
    fields = dict.fromkeys(joined, Field.flat_from_sizes("image", size))
    fields |= dict.fromkeys(counts, Field.batched("image", keep_on_cpu=True))
    return MultiModalKwargsItems.from_hf_inputs(joined | counts, fields)["image"][0]
