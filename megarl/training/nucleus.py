"""Where top-k and top-p cut each token's distribution, found without gathering the vocabulary.

Both keep the logits from some value upward. Each tensor-parallel rank sorts its own shard, and the
ranks then search for that value together, by summing how much each has above a few candidates.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

_BITS_A_ROUND = 8  # of a float32's 32


@dataclass(frozen=True)
class Truncation:
    """As in vLLM, top-p applies to what top-k has left."""

    top_k: int = 0
    top_p: float = 1.0

    def __bool__(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


def floor_of(logits: Tensor, cut: Truncation, group: dist.ProcessGroup) -> Tensor:
    """For each row, a value between the last logit that is kept and the first that is not.

    `logits` is float32 [tokens, this rank's shard], and the result [tokens, 1]. Logits that tie
    with the last one are kept.
    """
    width = min(cut.top_k + 1, logits.shape[1]) if cut.top_k > 0 else logits.shape[1]
    values = logits.topk(width).values if cut.top_k > 0 else logits.sort(descending=True).values
    places = _places(values)
    if cut.top_k > 0:
        counts = torch.arange(width + 1, device=values.device).expand(len(values), -1)
        kept = _fewest_reaching(places, counts, cut.top_k, group)
    if cut.top_p < 1:
        mass = (values - _reduced(values[:, :1].clone(), dist.ReduceOp.MAX, group)).exp_()
        if cut.top_k > 0:
            mass *= counts[:, :-1] < kept
        sums = F.pad(mass.cumsum(1, dtype=torch.float64), (1, 0))
        total = _reduced(sums[:, -1:].clone(), dist.ReduceOp.SUM, group)
        kept = _fewest_reaching(places, sums, cut.top_p * total, group)
    last = values.gather(1, (kept - 1).clamp(min=0)).masked_fill(kept == 0, torch.inf)
    first = values.gather(1, kept.clamp(max=width - 1)).masked_fill(kept == width, -torch.inf)
    edges = _reduced(torch.cat([-last, first], dim=1), dist.ReduceOp.MAX, group)
    # The middle, since the logits are computed again in other shapes, and so with other rounding.
    return (edges[:, 1:] - edges[:, :1]) / 2


def _places(values: Tensor) -> Tensor:
    """int32 numbers that rise where the float32 `values` fall."""
    bits = values.view(torch.int32)
    return torch.where(bits < 0, bits & 0x7FFFFFFF, ~bits)


def _fewest_reaching(
    places: Tensor, sums: Tensor, goal: Tensor | int, group: dist.ProcessGroup
) -> Tensor:
    """This rank's part, [tokens, 1], of the fewest top logits whose weights reach `goal`.

    `places` is [tokens, width], and `sums[:, i]` the weight of a row's first i logits.
    """
    digits = torch.arange(1, 2**_BITS_A_ROUND + 1, device=places.device)
    short = places.new_full((len(places), 1), -(2**31) - 1, dtype=torch.int64)  # falls short
    for shift in range(32 - _BITS_A_ROUND, -1, -_BITS_A_ROUND):
        candidates = (short + digits * 2**shift).int()
        counts = torch.searchsorted(places, candidates, right=True)
        weights = _reduced(sums.gather(1, counts), dist.ReduceOp.SUM, group)
        too_few = (weights[:, :-1] < goal).sum(dim=1, keepdim=True)
        short = short + too_few * 2**shift
    return counts.gather(1, too_few)


def _reduced(
    values: Tensor, operation: dist.ReduceOp.RedOpType, group: dist.ProcessGroup
) -> Tensor:
    if group.size() > 1:
        dist.all_reduce(values, operation, group)
    return values
