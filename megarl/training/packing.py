"""Packs a micro-batch into one row of tokens without padding (Megatron's `thd` format).

The row is a prefix tree: tokens that sequences have in common stand in it once, and each branch
attends to its history.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megarl.distributed.device import host_bytes
from megarl.distributed.prefixes import Walk, fork
from megarl.types import LOSS_INPUT, Batch, SequenceInfo

_ALIGNMENT = 16  # in bytes: kernels want tensors to start at a multiple


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Move flat host tensors to the device in one copy from pinned memory, without waiting."""
    if device.type == "cpu":
        return list(tensors)
    sizes = [math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    staging = host_bytes(sum(sizes))

    def views(buffer: torch.Tensor) -> list[torch.Tensor]:
        parts = zip(buffer.split(sizes), tensors, strict=True)
        return [part[: tensor.nbytes].view(tensor.dtype) for part, tensor in parts]

    for view, tensor in zip(views(staging), tensors, strict=True):
        view.copy_(tensor)
    return views(staging.to(device, non_blocking=True))


class Segment(NamedTuple):
    """A segment is a run of one sequence's tokens in a packed row, or padding if `row` is None."""

    row: int | None  # the sequence's place in the data-parallel shard
    start: int  # the position of its first token in that sequence
    length: int
    follows: int | None = None  # the segment that holds the tokens just before these
    others: tuple[int, ...] = ()  # further rows that have these tokens, after the same history

    @property
    def rows(self) -> tuple[int, ...]:
        return () if self.row is None else (self.row, *self.others)

    @property
    def stop(self) -> int:
        """Return the position after a segment's last token, which is also its number of keys."""
        return self.start + self.length


class Layout:
    """Says which tokens of a packed row attend to which.

    Attributes:
        segments: in the depth-first order of their prefix tree.
        offsets: where each segment starts in the row, and last the row's length.
        positions: each token's position in its own sequence, for RoPE, [tokens].
        uses: how many sequences each token stands for, in float32, [tokens].
        is_real: false on padding, [tokens].
        is_flat: whether no segment has a history, so that nothing is shared.
    """

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.segments = segments
        self.device = device
        self.offsets = [0, *itertools.accumulate(segment.length for segment in segments)]
        positions = torch.cat([torch.arange(segment.start, segment.stop) for segment in segments])
        uses = self.for_each_token([len(segment.rows) for segment in segments]).float()
        self.positions, self.uses, self.is_real = upload([positions, uses, uses > 0], device)
        self.longest_query = max(segment.length for segment in segments)
        self.longest_key = max(segment.stop for segment in segments)
        self.is_flat = all(segment.follows is None for segment in segments)

    def for_each_token(self, of_segments: list[int]) -> torch.Tensor:
        """Expand one number for each segment of a packed row to one for each token, on the host."""
        return torch.from_numpy(np.repeat(of_segments, np.diff(self.offsets)))

    def history(self, number: int | None) -> np.ndarray:
        """Return the packed indices of the tokens from a prefix tree's root to a segment's end."""
        spans = [np.arange(0)]
        while number is not None:
            spans.append(np.arange(self.offsets[number], self.offsets[number + 1]))
            number = self.segments[number].follows
        return np.concatenate(spans[::-1])

    @property
    def work(self) -> tuple[int, int]:
        """Count a micro-batch's tokens and query-key pairs, without padding, for its FLOPs."""
        real = [s for s in self.segments if s.row is not None]
        pairs = sum(s.length * s.start + s.length * (s.length + 1) // 2 for s in real)
        return sum(s.length for s in real), pairs

    @cached_property
    def previous(self) -> torch.Tensor:
        """Return for each packed token the index of the previous one in its sequence, [tokens + 1].

        The extra last index stands for "none", and points to itself.
        """
        none = self.offsets[-1]
        places = torch.arange(-1, none)
        before_segments = [
            none if s.follows is None else self.offsets[s.follows + 1] - 1 for s in self.segments
        ]
        places[self.offsets] = torch.tensor([*before_segments, none])
        return upload([places], self.device)[0]

    @cached_property
    def flash_indices(self) -> list[torch.Tensor]:
        """Return the key index, `cu_seqlens_q` and `cu_seqlens_k` for variable-length attention.

        The index lists each segment's keys: its history's, and then its own.
        """
        index = np.concatenate([self.history(number) for number in range(len(self.segments))])
        key_offsets = [0, *itertools.accumulate(segment.stop for segment in self.segments)]
        cu_seqlens = [torch.tensor(ends, dtype=torch.int32) for ends in (self.offsets, key_offsets)]
        return upload([torch.from_numpy(index), *cu_seqlens], self.device)


def tree_segments(walk: Walk, rows: Mapping[SequenceInfo, int]) -> list[Segment]:
    """Return a segment for each run of tokens between two forks of a prefix tree.

    Args:
        rows: each sequence's index in the data-parallel shard.
    """
    segments: list[Segment] = []
    # A node's places in the walk, where its own tokens start, and the segment before them.
    pending: list[tuple[range, int, int | None]] = [(range(len(walk)), 0, None)] if walk else []
    while pending:
        node, start, follows = pending.pop()
        depth, branches = fork(walk, node)
        if depth > start:  # a sequence may end inside another
            row, *others = (rows[walk[place]] for place in node)
            segments.append(Segment(row, start, depth - start, follows, tuple(others)))
            follows = len(segments) - 1
        pending += [(branch, depth, follows) for branch in reversed(branches)]
    return segments


def padded(segments: list[Segment], multiple: int, at_least: int = 1) -> list[Segment]:
    """Pad a packed row until it has at least `at_least` tokens, and a multiple of `multiple`."""
    total = sum(segment.length for segment in segments)
    filler = math.ceil(max(total, at_least) / multiple) * multiple - total
    if filler:
        return [*segments, Segment(None, 0, filler)]
    return segments


class Targets(NamedTuple):
    """Holds what the last pipeline stage needs of a micro-batch, with the loss mask applied.

    Sequences that train the same token after the same history share one prediction of it.
    """

    positions: torch.Tensor  # where in the packed row each prediction is made, [predictions]
    tokens: torch.Tensor  # [predictions]
    predictions: torch.Tensor  # that of each trained token, sequence by sequence, [trained]
    lengths: torch.Tensor  # as in LossFields, [sequences]
    list_sizes: torch.Tensor  # as in LossFields, [lists]
    weights: torch.Tensor  # of the loss aggregation, [trained]
    fields: dict[str, torch.Tensor]  # each [trained]


class MicroBatch:
    """Packs some sequences of a batch into one row. Each pipeline stage uploads only what it reads.

    Attributes:
        rows: the sequences' indices in the shard, in the order in which the loss gets them.
    """

    def __init__(
        self,
        batch: Batch,
        segments: list[Segment],
        device: torch.device,
        token_weight: Callable[[SequenceInfo], float],
    ) -> None:
        self.batch = batch
        self.device = device
        self.layout = Layout(segments, device)
        self._token_weight = token_weight
        self._last_segments = {row: number for number, s in enumerate(segments) for row in s.rows}

        # The prefix tree sorts sequences by their tokens, so inner lists need their order back.
        lists: dict[object, list[int]] = {}
        for row in self._last_segments:
            lists.setdefault(batch.shard[row].stays_with or row, []).append(row)
        self._lists = [
            sorted(rows, key=lambda row: batch.shard[row].index) for rows in lists.values()
        ]
        self.rows = [row for rows in self._lists for row in rows]

    def input_ids(self) -> torch.Tensor:
        """Return the token ids of the packed row on the device, [tokens]. Padding has the id 0."""
        tokens = self.batch.inputs["tokens"]
        parts = []
        for segment in self.layout.segments:
            if segment.row is None:
                parts.append(torch.zeros(segment.length, dtype=torch.int32))
            else:
                parts.append(tokens[segment.row][segment.start : segment.stop])
        return upload([torch.cat(parts).long()], self.device)[0]

    def routes(self) -> torch.Tensor | None:
        """Return the engine's experts in this rank's layers, [tokens, layers, chosen], or -1."""
        routes = self.batch.routes
        if not routes:
            return None
        packed = torch.full((self.layout.offsets[-1], *routes[0].shape[1:]), -1, dtype=torch.int16)
        for segment, offset in zip(self.layout.segments, self.layout.offsets, strict=False):
            if segment.row is not None:
                known = routes[segment.row][segment.start : segment.stop]
                packed[offset : offset + len(known)] = known
        return upload([packed.flatten()], self.device)[0].view(packed.shape)

    @cached_property
    def _predictions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a micro-batch's distinct next-token predictions, as arrays on the host.

        They are each prediction's position and target token, and each trained token's prediction.
        """
        # A position and a token are joined into one int64, so that `unique` finds equal pairs.
        pairs = [np.arange(0)]
        for row in self.rows:
            is_trained = self.batch.inputs["loss_mask"][row].numpy()[1:]
            tokens = self.batch.inputs["tokens"][row].numpy()[1:]
            positions = self.layout.history(self._last_segments[row])
            pairs.append(positions[is_trained] << 32 | tokens[is_trained])
        distinct, predictions = np.unique(np.concatenate(pairs), return_inverse=True)
        return distinct >> 32, distinct.astype(np.int32), predictions

    def predictions_before(self, position: int) -> int:
        """Return how many trained tokens are predicted before a position of the packed row."""
        sorted_positions = self._predictions[0]
        return int(np.searchsorted(sorted_positions, position))

    @cached_property
    def targets(self) -> Targets:
        shard = self.batch.shard
        lengths: list[int] = []
        list_sizes = []
        for rows in self._lists:
            first = shard[rows[0]]
            of_list = first.stays_with.lengths if first.stays_with else (first.trained,)
            lengths += of_list
            list_sizes.append(len(of_list))

        trained = torch.tensor([shard[row].trained for row in self.rows], dtype=torch.long)
        weights = [self._token_weight(shard[row]) for row in self.rows]
        fields = {
            name: _joined([values[row] for row in self.rows])
            for name, values in self.batch.fields.items()
        }
        on_host = [
            *map(torch.from_numpy, self._predictions),
            torch.tensor(lengths, dtype=torch.long),
            torch.tensor(list_sizes, dtype=torch.long),
            torch.tensor(weights, dtype=LOSS_INPUT.dtype).repeat_interleave(trained),
            *fields.values(),
        ]
        on_device = iter(upload(on_host, self.device))
        return Targets(
            positions=next(on_device),
            tokens=next(on_device),
            predictions=next(on_device),
            lengths=next(on_device),
            list_sizes=next(on_device),
            weights=next(on_device),
            fields=dict(zip(fields, on_device, strict=True)),
        )


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts) if parts else torch.empty(0, dtype=LOSS_INPUT.dtype)
