"""What a loss function sees of a micro-batch.

The loss mask is applied before the loss: only trained tokens arrive, end to end in one flat row.
"""

from collections.abc import Callable, Mapping
from typing import NoReturn

import torch

from megarl.utils.errors import UserError
from megarl.utils.statistics import MetricAccumulator


class LossFields(dict[str, torch.Tensor]):
    """The sequences' fields by name, each float32 [trained_tokens].

    Attributes:
        lengths: each sequence's number of trained tokens, [sequences].
        weights: the factor that the aggregation will put on each token's loss, [trained_tokens].
        entropy: of the policy where each token was drawn, with gradient, [trained_tokens].
        metrics: collects statistics without waiting for the device.
    """

    def __init__(
        self,
        fields: Mapping[str, torch.Tensor],
        lengths: torch.Tensor,
        weights: torch.Tensor,
        entropy: torch.Tensor | None,
        metrics: MetricAccumulator,
    ) -> None:
        super().__init__(fields)
        self.lengths, self.weights, self.entropy, self.metrics = lengths, weights, entropy, metrics

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(f"the loss reads the field {name!r}, but the sequences have {list(self)}")


# From log-probs (a critic's: values) and fields to each token's loss, both [trained_tokens].
LossFunction = Callable[[torch.Tensor, LossFields], torch.Tensor]


def sequence_sums(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """At each token, the sum of `values` over its sequence. [trained_tokens] in and out."""
    up_to_end = values.double().cumsum(0)[lengths.cumsum(0) - 1]
    sums = up_to_end.diff(prepend=up_to_end.new_zeros(1))
    return sums.to(values.dtype).repeat_interleave(lengths, output_size=len(values))
