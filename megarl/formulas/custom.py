"""Loads a user's advantage or loss function, calls it, and checks what it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.config.algorithms import GROUP_ADVANTAGES, TOKEN_ADVANTAGES
from megarl.formulas.objectives import OBJECTIVES, Losses, Objective
from megarl.utils.errors import UserError
from megarl.utils.user_code import load_function


def load_advantage(name: str) -> Callable[..., Any] | None:
    """Load the function that `algorithm.advantage` names, or return None for a built-in name."""
    if name in GROUP_ADVANTAGES + TOKEN_ADVANTAGES:
        return None
    return load_function("algorithm.advantage", name, ("rewards", "lengths"))


def load_objective(name: str) -> Objective:
    """Return the objective that `algorithm.loss` names, whether it is built in or the user's."""
    if name in OBJECTIVES:
        return OBJECTIVES[name]
    keywords = ("log_probs", "old_log_probs", "advantages", "lengths")
    return objective(load_function("algorithm.loss", name, keywords))


def _checked(who: str, result: Any, shape: torch.Size) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UserError(f"{who} must return a tensor of shape {tuple(shape)}, not {found}")
    return result


def checked_losses(who: str, result: Any, logprobs: Tensor) -> Tensor:
    """Return a loss function's result, or raise unless it is one differentiable loss a token."""
    losses = _checked(who, result, logprobs.shape)
    if not losses.requires_grad:
        raise UserError(f"{who} returned a tensor that has no gradient")
    return losses


def advantages(
    function: Callable[..., Any],
    rewards: Sequence[Sequence[float]],
    lengths: Sequence[Sequence[int]],
) -> list[list[float]]:
    """Call a user's advantage function on a step's groups, and return each group's advantages.

    The function takes tables of the shape [groups, n]. Masked episodes make some groups smaller,
    and no number could stand in for them, so it is called once for each size of group.
    """
    found: dict[int, list[float]] = {}
    for size in sorted({len(group) for group in rewards}):
        numbers = [number for number, group in enumerate(rewards) if len(group) == size]
        table = torch.tensor([rewards[number] for number in numbers], dtype=torch.float64)
        result = function(rewards=table, lengths=torch.tensor([lengths[n] for n in numbers]))
        if not _checked("algorithm.advantage", result, table.shape).isfinite().all():
            raise UserError(f"algorithm.advantage is not finite for the rewards {rewards!s:.200}")
        found.update(zip(numbers, result.double().tolist(), strict=True))
    return [found[number] for number in range(len(rewards))]


def objective(function: Callable[..., Any]) -> Objective:
    """Wrap a user's loss function so that it can be called like the built-in objectives."""

    def call(
        logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, _: AlgorithmConfig
    ) -> Losses:
        losses = function(
            log_probs=logprobs, old_log_probs=old, advantages=advantages, lengths=lengths
        )
        never_clipped = torch.zeros_like(logprobs, dtype=torch.bool)
        return checked_losses("algorithm.loss", losses, logprobs), never_clipped

    return call
