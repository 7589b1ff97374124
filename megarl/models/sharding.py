"""Splits Hugging Face tensors into a tensor-parallel rank's shard, and joins shards again.

Both directions follow the same list of pieces, so they cannot disagree.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from megarl.models.families import ShardKind
from megarl.models.spec import ModelSpec, Weight
from megarl.models.towers import PREFIX


class Piece(NamedTuple):
    """Names a range of a Hugging Face tensor, along the axis that tensor parallel divides."""

    name: str
    start: int
    stop: int


def _axis(weight: Weight) -> int:
    return 1 if weight.mapping.shard is ShardKind.COLUMNS else 0


def pieces(spec: ModelSpec, weight: Weight, rank: int, ranks: int) -> list[Piece]:
    """Return the ranges of Hugging Face tensors that lie end to end in one rank's shard."""
    sizes = {name: shape[_axis(weight)] for name, shape in weight.shapes.items()}
    if not weight.mapping.shard.divides:
        return [Piece(name, 0, size) for name, size in sizes.items()]
    if weight.mapping.shard is ShardKind.SORTED_ROWS:
        return _sorted_pieces(weight, spec.size(weight.mapping.heads), rank, ranks)

    parts = []  # the tensors, or their fused parts, such as the gate and the up projection
    for name, size in sizes.items():
        ends = itertools.accumulate(weight.fused.get(name, (size,)), initial=0)
        parts += [Piece(name, start, stop) for start, stop in itertools.pairwise(ends)]

    # The whole parameter is a series of blocks, each with an equal share of every part.
    if weight.mapping.shard is ShardKind.QKV:
        blocks = spec.size(weight.mapping.heads)
    elif len(parts) > 1:
        blocks = ranks
    else:
        blocks = 1

    width = math.ceil(sum(sizes.values()) / ranks)
    result = []
    offset = -rank * width  # where the next share starts, seen from this shard's start
    for block in range(blocks):
        for part in parts:
            length = (part.stop - part.start) // blocks
            start = max(0, -offset)
            stop = min(length, width - offset)
            if start < stop:
                base = part.start + block * length
                result.append(Piece(part.name, base + start, base + stop))
            offset += length
    return result


def _sorted_pieces(weight: Weight, heads: int, rank: int, ranks: int) -> list[Piece]:
    """Return a rank's rows part by part, of tensors that hold their fused parts head by head."""
    own_heads = range(rank * heads // ranks, (rank + 1) * heads // ranks)
    result = []
    for name, widths in weight.fused.items():
        ends = list(itertools.accumulate((width // heads for width in widths), initial=0))
        for start, stop in itertools.pairwise(ends):
            for head in own_heads:
                first = head * ends[-1]
                result.append(Piece(name, first + start, first + stop))
    return result


def shard_shape(weight: Weight, ranks: int) -> list[int]:
    """Return the shape that a Megatron parameter has on each of `ranks` tensor-parallel ranks."""
    axis = _axis(weight)
    shapes = list(weight.shapes.values())
    shape = list(shapes[0])
    parts = ranks if weight.mapping.shard.divides else 1
    shape[axis] = math.ceil(sum(other[axis] for other in shapes) / parts)
    return shape


def _places(
    spec: ModelSpec, weight: Weight, shard: torch.Tensor, rank: int, ranks: int
) -> Iterator[tuple[Piece, torch.Tensor]]:
    """Yield each range of a Hugging Face tensor in a rank's shard, with the view that holds it."""
    offset = 0
    for piece in pieces(spec, weight, rank, ranks):
        yield piece, shard.narrow(_axis(weight), offset, piece.stop - piece.start)
        offset += piece.stop - piece.start


def fill_shard(
    spec: ModelSpec,
    weight: Weight,
    shard: torch.Tensor,
    rank: int,
    ranks: int,
    read: Callable[[str, tuple[slice, ...]], torch.Tensor],
) -> None:
    """Fill a tensor-parallel rank's shard of a parameter in place, from Hugging Face tensors.

    Args:
        read: takes a tensor's name and slices, and returns that part of the tensor.
    """
    shard.zero_()  # the padding of the vocabulary
    for (name, start, stop), place in _places(spec, weight, shard, rank, ranks):
        place.copy_(read(name, (slice(None),) * _axis(weight) + (slice(start, stop),)))


def join_shards(
    spec: ModelSpec, weight: Weight, shards: Sequence[torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Join all ranks' shards of a parameter into Hugging Face tensors, which may be views."""
    parts: dict[str, dict[int, torch.Tensor]] = {name: {} for name in weight.shapes}
    for rank, shard in enumerate(shards):
        for piece, place in _places(spec, weight, shard, rank, len(shards)):
            parts[piece.name][piece.start] = place
    for name, by_start in parts.items():
        tensors = [by_start[start] for start in sorted(by_start)]
        yield name, tensors[0] if len(tensors) == 1 else torch.cat(tensors, _axis(weight))


def saved_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape under which a checkpoint stores a tensor.

    A vision tower's convolution is stored as a matrix, so that any flat slice of it is a few
    rectangles. A number is stored as a vector.
    """
    is_flattened = name.startswith(PREFIX) and len(shape) > 2
    return (shape[0], math.prod(shape[1:])) if is_flattened else shape or (1,)


def boxes(
    spec: ModelSpec,
    weight: Weight,
    rank: int,
    ranks: int,
    flat: torch.Tensor,
    start: int,
    width: int,
) -> Iterator[tuple[str, tuple[int, ...], torch.Tensor]]:
    """Locate a rank's slice of the distributed optimizer in the Hugging Face tensors.

    Args:
        flat: the elements from `start` on of the tensor-parallel rank's flattened shard.
        width: the length of that shard's rows.

    Yields:
        A tensor's name, an offset in that tensor, and the view of `flat` that lies there.
    """
    axis = _axis(weight)
    for corner, block in _rectangles(flat, start, width):
        skip = corner[axis]  # from the current piece's start to the block's
        for name, first, last in pieces(spec, weight, rank, ranks):
            low = max(0, -skip)
            high = min(block.shape[axis], last - first - skip)
            if low < high:
                offset = list(corner)
                offset[axis] = first + skip + low
                row, column = offset
                view = block.narrow(axis, low, high - low)
                dimensions = len(saved_shape(name, weight.shapes[name]))
                if dimensions == 1:
                    yield name, (row,), view[:, 0]
                elif dimensions == 2:
                    yield name, (row, column), view
                else:  # a depthwise convolution's [channels, 1, kernel]
                    yield name, (row, 0, column), view[:, None]
            skip -= last - first


def _rectangles(
    flat: torch.Tensor, start: int, width: int
) -> Iterator[tuple[tuple[int, int], torch.Tensor]]:
    """Split a flat slice of a matrix into a partial row, whole rows and another partial row.

    Each comes with the row and column of its first element.
    """
    head = min(-start % width, len(flat))
    body = (len(flat) - head) // width * width
    for part in flat.split([head, body, len(flat) - head - body]):
        if len(part):
            yield divmod(start, width), part.view(-1, min(width, len(part)))
        start += len(part)
