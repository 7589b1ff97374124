"""Lays a micro-batch out as one row of tokens, in which a bundle's prompt stands once."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from megarl.distributed.balance import Bundle
from megarl.types import NOT_SAMPLED, Batch


class Segment(NamedTuple):
    """A run of tokens from one row of the batch, or filler if `row` is None."""

    row: int | None
    start: int
    length: int
    follows: int | None = None  # the segment that holds its prompt
    is_prompt: bool = False


class Layout:
    """Which tokens attend to which. It follows from lengths alone, so every stage knows it."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        self.offsets = [0, *itertools.accumulate(segment.length for segment in segments)]
        ranges = [torch.arange(s.start, s.start + s.length) for s in segments]
        self.positions = torch.cat(ranges).to(device)
        self.longest_query = max(segment.length for segment in segments)
        self.longest_key = max(map(self.key_length, segments))
        self._mask: torch.Tensor | None = None

    @staticmethod
    def key_length(segment: Segment) -> int:
        return segment.start + segment.length

    @property
    def work(self) -> tuple[int, int]:
        """The tokens, and the pairs of a token and one that it attends to. Filler is left out."""
        real = [s for s in self.segments if s.row is not None]
        pairs = sum(s.length * s.start + s.length * (s.length + 1) // 2 for s in real)
        return sum(s.length for s in real), pairs

    @cached_property
    def is_real(self) -> torch.Tensor:
        parts = [torch.full([s.length], s.row is not None) for s in self.segments]
        return torch.cat(parts).to(self.device)

    def causal_mask(self, segment: Segment, dtype: torch.dtype) -> torch.Tensor:
        """The additive mask of a segment that follows a prompt: a view of one for all of them."""
        if self._mask is None:
            size = max(self.key_length(s) for s in self.segments if s.follows is not None)
            self._mask = torch.full((size, size), -torch.inf, dtype=dtype, device=self.device)
            self._mask.triu_(1)
        return self._mask[segment.start : self.key_length(segment), : self.key_length(segment)]

    @cached_property
    def flash_indices(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Where each segment's keys lie, and the cumulative query and key lengths."""
        spans = [torch.arange(a, b) for a, b in itertools.pairwise(self.offsets)]
        index = [
            spans[part]
            for number, segment in enumerate(self.segments)
            for part in (segment.follows, number)
            if part is not None
        ]
        key_offsets = [0, *itertools.accumulate(map(self.key_length, self.segments))]
        return (
            torch.cat(index).to(self.device),
            torch.tensor(self.offsets, dtype=torch.int32, device=self.device),
            torch.tensor(key_offsets, dtype=torch.int32, device=self.device),
        )


class MicroBatch:
    def __init__(
        self,
        batch: Batch,
        bundles: Sequence[Bundle],
        row_numbers: dict[tuple[int, int], int],
        multiple: int,
        device: torch.device,
        at_least: int = 1,
    ) -> None:
        self.batch, self.device = batch, device
        self.rows = [row for bundle in bundles for row in bundle]
        self.row_numbers = [row_numbers[row.key] for row in self.rows]
        segments: list[Segment] = []
        for bundle in bundles:
            # The prompt's last token predicts the first answer token, so each sample keeps its own.
            shared = bundle[0].prompt_length - 1 if len(bundle) > 1 else 0
            follows = len(segments) if shared else None
            if shared:
                segments.append(Segment(row_numbers[bundle[0].key], 0, shared, is_prompt=True))
            for row in bundle:
                segments.append(
                    Segment(row_numbers[row.key], shared, row.length - 1 - shared, follows)
                )
        # Sequence and context parallel cut the row into equal parts, and none may be empty.
        total = sum(segment.length for segment in segments)
        if filler := math.ceil(max(total, at_least) / multiple) * multiple - total:
            segments.append(Segment(None, 0, filler))
        self.layout = Layout(segments, device)

    def input_ids(self) -> torch.Tensor:
        tokens = self.batch.fields["tokens"]
        parts = [
            torch.zeros(length, dtype=torch.int32) if row is None else tokens[row][start:][:length]
            for row, start, length, *_ in self.layout.segments
        ]
        return torch.cat(parts).to(self.device, torch.long)

    def _is_trained(self, row_number: int) -> torch.Tensor:
        return self.batch.fields["versions"][row_number] != NOT_SAMPLED

    def predicting_positions(self) -> torch.Tensor:
        """Where in the packed row the next token is a trained one."""
        parts = [
            torch.zeros(s.length, dtype=torch.bool)
            if s.row is None or s.is_prompt
            else self._is_trained(s.row)[s.start + 1 :]
            for s in self.layout.segments
        ]
        return torch.cat(parts).nonzero().squeeze(1).to(self.device)

    def gather(self, name: str) -> torch.Tensor:
        """A field's values at the trained tokens."""
        parts = [self.batch.fields[name][n][self._is_trained(n)] for n in self.row_numbers]
        return (torch.cat(parts) if parts else torch.empty(0)).to(self.device)

    def scatter(self, values: torch.Tensor, field: list[torch.Tensor]) -> None:
        """The reverse of `gather`."""
        parts = values.cpu().split([row.sampled for row in self.rows]) if self.rows else []
        for number, part in zip(self.row_numbers, parts, strict=True):
            field[number][self._is_trained(number)] = part
