"""Gives each branch of a prefix tree the keys and values of its history."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from megarl.training import kernels
from megarl.training.kernels.branch_sum import branch_sum
from megarl.training.packing import Layout, upload

# Short segments share a call up to this many tokens. A larger block computes more that is masked.
_BLOCK_TOKENS = 128


class _Gather(torch.autograd.Function):
    """Selects rows by an index, and sums their gradients in float32: a row may have many copies."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.index = index
        ctx.shape = source.shape
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        (grad,) = grads
        exact = grad.float()
        summed = exact.new_zeros(ctx.shape).index_add_(0, ctx.index, exact)
        return summed.to(grad.dtype), None


def gathered(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Copy the tokens that an index lists: [tokens, heads, dim] to [len(index), heads, dim]."""
    copy: torch.Tensor = _Gather.apply(source, index)
    return copy


class _WithHistories(torch.autograd.Function):
    """Does what `_Gather` does for flash attention's keys, with a fused backward pass."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, layout: Layout) -> torch.Tensor:
        index, _, cu_seqlens_k = layout.flash_indices
        ctx.places = (layout.positions, _subtrees_of(layout), cu_seqlens_k)
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return branch_sum(grads[0].contiguous(), *ctx.places), None


_subtrees: "weakref.WeakKeyDictionary[Layout, torch.Tensor]" = weakref.WeakKeyDictionary()


def _subtrees_of(layout: Layout) -> torch.Tensor:
    """Return each token's own segment, and the first one after its subtree, [2, tokens]."""
    if layout not in _subtrees:
        numbers = list(range(len(layout.segments)))
        bounds = [layout.for_each_token(each) for each in (numbers, _subtree_stops(layout))]
        _subtrees[layout] = upload([torch.cat(bounds)], layout.device)[0].view(2, -1)
    return _subtrees[layout]


@contextlib.contextmanager
def with_histories(layout: Layout, *sources: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """This context manager yields keys and values with each segment's history before its own.

    It keeps autograd from saving those copies, and the backward pass gathers them again. Otherwise
    every layer would hold a long history once for each branch.
    """
    if layout.is_flat:
        yield [source.contiguous() for source in sources]
        return
    index = layout.flash_indices[0]

    def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
        return id(tensor.untyped_storage()), tensor.shape, tensor.stride()

    if kernels.is_used("branch_sum", index):
        copies = [_WithHistories.apply(source, layout) for source in sources]
    else:
        copies = [gathered(source, index) for source in sources]
    origins = {
        identity(copy): source.detach() for copy, source in zip(copies, sources, strict=True)
    }

    def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        if identity(tensor) in origins:
            return origins[identity(tensor)], True
        return tensor.detach(), False

    def restore(kept: tuple[torch.Tensor, bool]) -> torch.Tensor:
        tensor, is_origin = kept
        return tensor.index_select(0, index) if is_origin else tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, restore):
        yield copies


class Blocks(NamedTuple):
    """Divides packed sequences into blocks of whole segments, for masked SDPA attention."""

    queries: list[int]  # each block's tokens
    keys: list[int]  # its history's tokens and its own
    places: torch.Tensor  # their places in the row, [sum of keys]
    masks: list[torch.Tensor | None]  # additive, [queries, keys], or None for the causal one


_blocks: "weakref.WeakKeyDictionary[Layout, dict[Any, Blocks]]" = weakref.WeakKeyDictionary()


def blocks_of(layout: Layout, window: int | None, has_sink: bool, dtype: torch.dtype) -> Blocks:
    """Return the attention blocks and masks of a packed micro-batch, cached across layers.

    With `has_sink`, each mask has one more key, which all queries see.
    """
    known = _blocks.setdefault(layout, {})
    kind = (window, has_sink, dtype)
    if kind not in known:
        known[kind] = _make_blocks(layout, *kind)
    return known[kind]


def _make_blocks(layout: Layout, window: int | None, has_sink: bool, dtype: torch.dtype) -> Blocks:
    offsets = layout.offsets
    runs = _runs_of_segments(layout)
    # In depth-first order a token is seen by the tokens from itself to the end of its subtree. So
    # all that a block sees outside itself is the history of its first segment.
    places = []
    for run in runs:
        history = layout.history(layout.segments[run.start].follows)
        places.append(np.concatenate([history, np.arange(offsets[run.start], offsets[run.stop])]))
    ends = [offsets[stop] for stop in _subtree_stops(layout)]
    on_host = [torch.from_numpy(np.concatenate(places)), layout.for_each_token(ends)]
    index, subtree_ends = upload(on_host, layout.device)
    query_counts = [offsets[run.stop] - offsets[run.start] for run in runs]
    key_counts = list(map(len, places))

    masks: list[torch.Tensor | None] = []
    for run, count, keys in zip(runs, query_counts, index.split(key_counts), strict=True):
        is_one_sequence = len(run) == 1 and count == len(keys)
        fits_window = not window or count <= window
        if is_one_sequence and fits_window and not has_sink:
            masks.append(None)
            continue
        queries = keys[-count:, None]
        is_hidden = (queries < keys) | (queries >= subtree_ends[keys])
        if window:
            is_hidden |= layout.positions[queries] >= layout.positions[keys] + window
        if has_sink:
            is_hidden = F.pad(is_hidden, (0, 1))
        masks.append(torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf))
    return Blocks(query_counts, key_counts, index, masks)


def _runs_of_segments(layout: Layout) -> list[range]:
    """Group a packed micro-batch's consecutive segments into blocks for masked attention.

    A block exceeds the size limit only if it is a single segment.
    """
    count = len(layout.segments)
    starts = [0]
    for number in range(1, count):
        if layout.offsets[number + 1] - layout.offsets[starts[-1]] > _BLOCK_TOKENS:
            starts.append(number)
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, count])]


def _subtree_stops(layout: Layout) -> list[int]:
    """Return, for each segment of a packed prefix tree, the first segment after its subtree."""
    stops = list(range(1, len(layout.segments) + 1))
    for number in reversed(range(len(layout.segments))):
        parent = layout.segments[number].follows
        if parent is not None:
            stops[parent] = max(stops[parent], stops[number])
    return stops
