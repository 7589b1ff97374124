"""Defines what a loss function sees of a micro-batch, and what it may return.

The loss mask is applied before the loss: only trained tokens arrive, end to end in one flat row.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch

from megarl.utils.errors import UserError
from megarl.utils.statistics import MetricAccumulator

# Stands before the names of the metrics that a loss returns, among the statistics of a pass.
RETURNED = "returned:"


class LossFields(dict[str, torch.Tensor]):
    """Gives a loss function the sequences' fields by name, each in float32, [trained_tokens].

    Attributes:
        lengths: each sequence's number of trained tokens, [sequences]. The sequences of an inner
            list stand side by side in their order, so with pairs the first of each is at `[0::2]`.
        list_sizes: the number of sequences in each inner list, [lists]. A sequence that was passed
            alone counts as a list of one.
        weights: the factor that the aggregation will put on each token's loss, [trained_tokens].
        entropy: of the policy where each token was drawn, with gradient, [trained_tokens].
        metrics: collects statistics without waiting for the device.
        rows: the sequences' places in the data-parallel shard, in the order of their tokens.
    """

    def __init__(
        self,
        fields: Mapping[str, torch.Tensor],
        lengths: torch.Tensor,
        weights: torch.Tensor,
        entropy: torch.Tensor | None,
        metrics: MetricAccumulator,
        list_sizes: torch.Tensor | None = None,
        rows: Iterable[int] = (),
    ) -> None:
        super().__init__(fields)
        self.lengths = lengths
        self.list_sizes = torch.ones_like(lengths) if list_sizes is None else list_sizes
        self.weights = weights
        self.entropy = entropy
        self.metrics = metrics
        self.rows = list(rows)

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(f"the loss reads the field {name!r}, but the sequences have {list(self)}")


# Takes the log-probs (a critic's: values) and the fields. Returns each token's loss, perhaps with
# metrics by name. All tensors are [trained_tokens].
LossFunction = Callable[
    [torch.Tensor, LossFields], torch.Tensor | tuple[torch.Tensor, Mapping[str, torch.Tensor]]
]


def losses_and_metrics(
    result: Any, logprobs: torch.Tensor
) -> tuple[torch.Tensor, Mapping[str, torch.Tensor]]:
    """Check what a loss function returned, and split it into the tokens' losses and the metrics."""
    losses = result
    metrics: Any = {}
    if isinstance(result, tuple) and len(result) == 2:
        losses, metrics = result

    _check_one_for_each_token("the loss function must return", losses, logprobs)
    if not losses.requires_grad:
        raise UserError("the loss function returned a tensor that has no gradient")
    if not isinstance(metrics, Mapping):
        raise UserError(f"the loss function's metrics must be a dict, not {type(metrics).__name__}")
    for name, values in metrics.items():
        if name == "loss" or not isinstance(name, str):
            raise UserError(f"the loss function's metric {name!r} needs another name")
        _check_one_for_each_token(f"the loss function's metric {name!r} must be", values, logprobs)
    return losses, metrics


def _check_one_for_each_token(complaint: str, values: Any, logprobs: torch.Tensor) -> None:
    if not isinstance(values, torch.Tensor):
        found = type(values).__name__
    elif values.shape != logprobs.shape:
        found = str(tuple(values.shape))
    else:
        return
    raise UserError(f"{complaint} a tensor of shape {tuple(logprobs.shape)}, not {found}")


def sequence_sums(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Return at each token the sum of `values` over all tokens of its sequence.

    Args:
        values: [trained_tokens], like the result.
        lengths: each sequence's number of trained tokens, [sequences].
    """
    running_sums = torch.nn.functional.pad(values.double().cumsum(0), (1, 0))
    ends = lengths.cumsum(0)
    sums = running_sums[ends] - running_sums[ends - lengths]
    return sums.to(values.dtype).repeat_interleave(lengths, output_size=len(values))
