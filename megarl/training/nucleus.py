"""Finds each token's top-k and top-p logit threshold, without gathering the sharded logits.

Both keep the logits from some threshold upward, with all that tie at the threshold. In bfloat16
such ties are common, and the engine follows the same rule (compat/vllm_sampler.py). Each
tensor-parallel rank sorts its own shard of the vocabulary. The ranks then search for the threshold
together, by summing how much each has above a few candidates.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

_BITS_A_ROUND = 8  # of a float32's 32


@dataclass(frozen=True)
class Truncation:
    """Holds the sampler's top-k and top-p. As in vLLM, top-p applies to what top-k has left."""

    top_k: int = 0
    top_p: float = 1.0

    def __bool__(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


def floor_of(logits: Tensor, truncation: Truncation, group: dist.ProcessGroup) -> Tensor:
    """Return each token's top-k and top-p threshold, between its kept and its dropped logits.

    It is midway between the lowest kept logit and the next lower one, because the logits are
    computed again in other shapes, and so with other rounding.

    Args:
        logits: float32, [tokens, this rank's shard of the vocabulary].
        group: the tensor-parallel ranks, which all get the same result, [tokens, 1].
    """
    if truncation.top_k > 0:
        top = logits.topk(min(truncation.top_k, logits.shape[1])).values
        counts = torch.arange(top.shape[1] + 1, device=top.device).expand(len(top), -1)
        lowest = _lowest_needed(top, counts, truncation.top_k, group)
        if truncation.top_p < 1:
            lowest = _top_p_of_top_k(logits, top, lowest, truncation.top_p, group)
    else:
        ordered = logits.sort(descending=True).values
        mass = (ordered - _largest(ordered, group)).exp_()
        lowest = _top_p(ordered, mass, 0.0, truncation.top_p, group)

    below = logits.masked_fill(logits >= lowest, -torch.inf).amax(dim=1, keepdim=True)
    return (lowest + _reduced(below, dist.ReduceOp.MAX, group)) / 2


def _top_p_of_top_k(
    logits: Tensor, top: Tensor, kth: Tensor, top_p: float, group: dist.ProcessGroup
) -> Tensor:
    """Return the lowest logit that top-p keeps of those that top-k has kept, [tokens, 1].

    Args:
        top: this rank's k largest logits in falling order, [tokens, k].
        kth: the k-th largest logit over all ranks, [tokens, 1].
    """
    largest = _largest(top, group)
    is_kept = top >= kth
    mass = (top - largest).exp_() * is_kept
    unlisted_ties = (logits >= kth).sum(dim=1, keepdim=True) - is_kept.sum(dim=1, keepdim=True)
    unlisted_mass = unlisted_ties * (kth - largest).exp()
    return _top_p(top, mass, unlisted_mass, top_p, group).maximum(kth)


def _top_p(
    ordered: Tensor,
    mass: Tensor,
    unlisted_mass: Tensor | float,
    top_p: float,
    group: dist.ProcessGroup,
) -> Tensor:
    """Return the lowest logit that is needed to reach the share `top_p` of the probability.

    Args:
        ordered: this rank's logits in falling order, [tokens, width].
        mass: their probabilities, up to a factor that all ranks share, [tokens, width].
        unlisted_mass: that of further logits on this rank, [tokens, 1].
    """
    sums = F.pad(mass.cumsum(1, dtype=torch.float64), (1, 0))
    total = _reduced(sums[:, -1:] + unlisted_mass, dist.ReduceOp.SUM, group)
    return _lowest_needed(ordered, sums, top_p * total, group)


def _lowest_needed(
    ordered: Tensor, sums: Tensor, goal: Tensor | int, group: dist.ProcessGroup
) -> Tensor:
    """Return the logit threshold at which the top tokens' summed weight reaches a goal, over TP.

    This is a radix search over the logits' bits, with one all-reduce for each digit. If the goal is
    out of reach, the result is the lowest of all. It is [tokens, 1].

    Args:
        ordered: this rank's logits in falling order, [tokens, width].
        sums: at `[:, i]` the weight of a row's first i logits, [tokens, width + 1].
    """
    keys = _rising_keys(ordered)
    digits = torch.arange(1, 2**_BITS_A_ROUND + 1, device=keys.device)
    # The highest key up to which the weights are known to fall short of the goal.
    short = keys.new_full((len(keys), 1), -(2**31) - 1, dtype=torch.int64)
    for shift in range(32 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        candidates = (short + digits * 2**shift).int()
        counts = torch.searchsorted(keys, candidates, right=True)
        weights = _reduced(sums.gather(1, counts), dist.ReduceOp.SUM, group)
        too_few = (weights[:, :-1] < goal).sum(dim=1, keepdim=True)
        short = short + too_few * 2**shift
    kept = counts.gather(1, too_few)
    lowest = ordered.gather(1, (kept - 1).clamp(min=0)).masked_fill(kept == 0, torch.inf)
    return _reduced(lowest, dist.ReduceOp.MIN, group)


def _rising_keys(values: Tensor) -> Tensor:
    """Map float32 values to int32 keys that are in the opposite order."""
    bits = values.view(torch.int32)
    return torch.where(bits < 0, bits & 0x7FFFFFFF, ~bits)


def _largest(ordered: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _reduced(ordered[:, :1].clone(), dist.ReduceOp.MAX, group)


def _reduced(
    values: Tensor, operation: dist.ReduceOp.RedOpType, group: dist.ProcessGroup
) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(values, operation, group)
    return values
