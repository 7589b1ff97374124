"""Calls a user's advantage or loss function, and checks what comes back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.formulas.objectives import Losses, Objective
from megarl.utils.errors import UserError

# The keywords with which the function that each key names is called.
ARGUMENTS = {
    "algorithm.advantage": ("rewards", "lengths"),
    "algorithm.loss": ("log_probs", "old_log_probs", "advantages", "lengths"),
}


def _checked(who: str, result: Any, shape: torch.Size) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UserError(f"{who} must return a tensor of shape {tuple(shape)}, not {found}")
    return result


def checked_losses(who: str, result: Any, logprobs: Tensor) -> Tensor:
    """`result`, if it is one differentiable loss for each token."""
    if not (losses := _checked(who, result, logprobs.shape)).requires_grad:
        raise UserError(f"{who} returned a tensor that has no gradient")
    return losses


def advantages(
    function: Callable[..., Any],
    rewards: Sequence[Sequence[float]],
    lengths: Sequence[Sequence[int]],
) -> list[list[float]]:
    """All three tables are [groups, n]."""
    table = torch.tensor(rewards, dtype=torch.float64)
    result = function(rewards=table, lengths=torch.tensor(lengths))
    if not _checked("algorithm.advantage", result, table.shape).isfinite().all():
        raise UserError(f"algorithm.advantage is not finite for the rewards {rewards!s:.200}")
    return list(result.double().tolist())


def objective(function: Callable[..., Any]) -> Objective:
    """The user's `algorithm.loss` in the form of the built-in objectives."""

    def call(
        logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, _: AlgorithmConfig
    ) -> Losses:
        losses = function(
            log_probs=logprobs, old_log_probs=old, advantages=advantages, lengths=lengths
        )
        never_clipped = torch.zeros_like(logprobs, dtype=torch.bool)
        return checked_losses("algorithm.loss", losses, logprobs), never_clipped

    return call
