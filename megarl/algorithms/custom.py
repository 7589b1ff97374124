"""Calls a user's advantage or loss function, and checks what comes back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from megarl.algorithms.objectives import Losses, Objective
from megarl.config import AlgorithmConfig
from megarl.utils.errors import UserError

ARGUMENTS = {
    "algorithm.advantage": ("rewards", "lengths"),
    "algorithm.loss": ("log_probs", "old_log_probs", "advantages", "lengths"),
}


def _checked(key: str, result: Any, shape: torch.Size) -> torch.Tensor:
    if not isinstance(result, torch.Tensor) or result.shape != shape:
        found = tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise UserError(f"{key} must return a tensor of shape {tuple(shape)}, not {found}")
    return result


def advantages(
    function: Callable[..., Any],
    rewards: Sequence[Sequence[float]],
    lengths: Sequence[Sequence[int]],
) -> list[list[float]]:
    table = torch.tensor(rewards, dtype=torch.float64)
    result = function(rewards=table, lengths=torch.tensor(lengths))
    if not _checked("algorithm.advantage", result, table.shape).isfinite().all():
        raise UserError(f"algorithm.advantage is not finite for the rewards {rewards!s:.200}")
    return list(result.double().tolist())


def objective(function: Callable[..., Any]) -> Objective:
    def call(
        new: torch.Tensor,
        old: torch.Tensor,
        advantages: torch.Tensor,
        lengths: torch.Tensor,
        _: AlgorithmConfig,
    ) -> Losses:
        losses = new  # a rank without samples has nothing to show the function
        if len(new):
            losses = function(
                log_probs=new, old_log_probs=old, advantages=advantages, lengths=lengths
            )
        if not _checked("algorithm.loss", losses, new.shape).requires_grad:
            raise UserError("algorithm.loss returned a tensor that has no gradient")
        return losses, torch.zeros_like(new, dtype=torch.bool)

    return call
