"""A micro-batch's trained tokens, in one flat row: no mask is needed, so no NaN passes one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from megarl.types import EpisodeSummary


@dataclass
class Trained:
    outputs: torch.Tensor  # a policy's log-probs, or a critic's values
    entropy: torch.Tensor | None
    fields: dict[str, torch.Tensor]
    rows: Sequence[EpisodeSummary]

    @cached_property
    def lengths(self) -> torch.Tensor:
        counts = [row.sampled for row in self.rows]
        return torch.tensor(counts, dtype=torch.long, device=self.outputs.device)

    def per_token(self, per_row: Sequence[float]) -> torch.Tensor:
        values = torch.tensor(per_row, dtype=torch.float32, device=self.outputs.device)
        return values.repeat_interleave(self.lengths, output_size=len(self.outputs))


def per_sample_sum(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """At each token, the sum over its sample."""
    up_to_end = values.double().cumsum(0)[lengths.cumsum(0) - 1]
    sums = up_to_end.diff(prepend=up_to_end.new_zeros(1))
    return sums.to(values.dtype).repeat_interleave(lengths, output_size=len(values))
