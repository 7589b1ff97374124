"""Adds vision to the trainer: image features replace token embeddings, and RoPE gets three axes.

The vision tower lies whole on each rank of the first stage. A rank encodes the images that fall
into its own slice of the packed row, so a trained tower's gradients are summed over TP and CP.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from megarl.models.spec import ModelSpec
from megarl.training.layers import summed_over_tp
from megarl.training.packing import MicroBatch, upload
from megarl.types import Batch, PlacedImage, SequenceInfo
from megarl.utils.errors import UserError


def has_images(micro: MicroBatch) -> bool:
    shard = micro.batch.shard
    return any(s.row is not None and shard[s.row].images for s in micro.layout.segments)


def build_tower(spec: ModelSpec, config: Any) -> torch.nn.Module:
    """Build a model's vision tower, with weights that await loading. `config` is Megatron's."""
    assert spec.tower
    modules = spec.tower.build(config.params_dtype).requires_grad_(spec.trains_tower)
    for parameter in modules.parameters():
        summed_over_tp(parameter, config)
    return modules


def with_features(
    vectors: torch.Tensor,
    first: int,
    micro: MicroBatch,
    spec: ModelSpec,
    modules: torch.nn.Module,
    recomputes: bool,
) -> torch.Tensor:
    """Replace the embeddings of image tokens by the vision tower's features.

    Features for later layers are appended as further columns, until `add_extra_level` takes them.

    Args:
        vectors: the embeddings of this rank's slice of the packed row, [tokens, 1, hidden].
        first: where that slice starts in the row.
        modules: the tower.
        recomputes: whether a trained tower runs again in the backward pass, to save memory.
    """
    assert spec.tower
    encoded: dict[str, torch.Tensor] = {}
    places = []
    parts = []
    for image, count, skipped, own in _image_tokens(micro, spec.tower.token, first, len(vectors)):
        if image.digest not in encoded:
            encoded[image.digest] = _features(micro.batch, image, spec, modules, recomputes)
        if len(encoded[image.digest]) != count:
            raise UserError(
                f"a sequence has {count} tokens for an image of which the model in {spec.folder} "
                f"makes {len(encoded[image.digest])}"
            )
        places.append(own)
        parts.append(encoded[image.digest][skipped : skipped + len(own)])
    vectors = F.pad(vectors, (0, spec.tower.extra_levels * spec.hidden))
    if not places:
        return vectors
    (index,) = upload([torch.cat(places)], micro.device)
    return vectors.index_copy(0, index, torch.cat(parts)[:, None])


def _image_tokens(
    micro: MicroBatch, token: int, first: int, length: int
) -> Iterator[tuple[PlacedImage, int, int, torch.Tensor]]:
    """Find the image tokens in the slice of a packed row that has `length` tokens from `first` on.

    Only an image's own run counts, since the policy may sample the placeholder `token` too.

    Yields:
        An image, its number of features, how many of them come before this part of it, and the
            indices of this part in the slice.
    """
    batch = micro.batch
    layout = micro.layout
    for segment, offset in zip(layout.segments, layout.offsets, strict=False):
        if segment.row is None:
            continue
        shift = offset - segment.start - first  # from a sequence's positions to the slice's
        low = max(segment.start, -shift)
        high = min(segment.stop, length - shift)
        for image in batch.shard[segment.row].images:
            run = batch.inputs["tokens"][segment.row][image.start : image.start + image.length]
            positions = image.start + (run == token).nonzero()[:, 0]
            own = positions[(positions >= low) & (positions < high)]
            if len(own):
                yield image, len(positions), int((positions < low).sum()), own + shift


def _features(
    batch: Batch, image: PlacedImage, spec: ModelSpec, modules: torch.nn.Module, recomputes: bool
) -> torch.Tensor:
    """Return the vision tower's features of an image. A frozen tower's are cached for the batch."""
    assert spec.tower
    weight = next(modules.parameters())
    key = (str(spec.folder), image.digest)
    if not spec.trains_tower and key in batch.image_features:
        return batch.image_features[key].to(weight.device)
    on_host = spec.tower.pixels(batch.image_sources[image.digest], image.digest)
    pixels = {
        name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
        for name, value in on_host.items()
    }
    if spec.trains_tower and recomputes and torch.is_grad_enabled():
        features: torch.Tensor = checkpoint(
            spec.tower.features, modules, pixels, use_reentrant=False
        )
        return features
    features = spec.tower.features(modules, pixels)
    if not spec.trains_tower:
        batch.image_features[key] = features.cpu()
    return features


def add_extra_level(layer: Any, hidden: int) -> None:
    """Make one of Qwen3-VL's first layers add a further level of image features to its output.

    The levels travel as extra columns of the hidden states, so that they cross pipeline stages and
    recomputation with their gradients. Each such layer takes the first of them.
    """
    plain: Callable[..., Any] = layer.forward

    def forward(hidden_states: torch.Tensor, **arguments: Any) -> Any:
        if hidden_states.shape[-1] == hidden:  # no image is in this micro-batch
            return plain(hidden_states, **arguments)
        later = hidden_states.shape[-1] - 2 * hidden
        own, level, rest = hidden_states.split([hidden, hidden, later], dim=-1)
        output, context = plain(own.contiguous(), **arguments)
        return torch.cat([output + level, rest], dim=-1), context

    layer.forward = forward


def three_axis_positions(micro: MicroBatch) -> torch.Tensor:
    """Return each token's time, row and column for M-RoPE (Wang et al., 2024), [tokens, 3]."""
    segments = micro.layout.segments
    rows = {segment.row for segment in segments if segment.row is not None}
    of_sequences = {row: _positions(micro.batch.shard[row]) for row in rows}
    parts = []
    for segment in segments:
        if segment.row is None:
            parts.append(torch.zeros(segment.length, 3, dtype=torch.long))
        else:
            parts.append(of_sequences[segment.row][segment.start : segment.stop])
    return upload([torch.cat(parts).flatten()], micro.device)[0].view(-1, 3)


def _positions(sequence: SequenceInfo) -> torch.Tensor:
    """Return the time, row and column of each token of a sequence, [length, 3].

    Text counts on all three axes alike. After an image it skips as much as the longer side.
    """
    positions = torch.arange(sequence.length)[:, None].repeat(1, 3)
    for image in sequence.images:
        end = image.start + image.length
        cells = torch.tensor(list(itertools.product([0], *map(range, image.grid))))
        positions[image.start : end] = positions[image.start] + cells
        positions[end:] -= image.length - max(image.grid)
    return positions
