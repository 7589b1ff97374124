"""Computes a softmax's statistics in one pass over a chunk of logits, and its gradient in another.

A row's maximum and sums are updated tile by tile, as in the online softmax (Milakov and Gimelshein,
2018). All arithmetic is in float32. The libraries' fused cross-entropies lack the entropy, or its
gradient, or the threshold of top-k and top-p.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape

MASKED_LOGIT = -1e6  # has no probability. With -inf, a chunk that keeps nothing would be NaN
_MASKED = tl.constexpr(MASKED_LOGIT)


def _new_statistics(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(3, len(logits), dtype=torch.float32)


@torch.library.custom_op("megarl::softmax_statistics", mutates_args=())
def statistics(
    logits: Tensor, targets: Tensor, floors: Tensor | None, start: int, temperature: float
) -> Tensor:
    """Return the logsumexp, the target's log-prob and the entropy of each row, [3, tokens].

    The log-prob is -inf where the target is in another chunk. All tensors must be contiguous.

    Args:
        logits: before the temperature, [tokens, columns].
        targets: token ids, [tokens].
        floors: after the temperature. Lower logits are left out, but for the target's, [tokens].
        start: the token id of the first column.
    """
    result = _new_statistics(logits)
    count, width = logits.shape
    rows, columns = tile_shape(width)
    if count:
        _softmax_statistics[(triton.cdiv(count, rows),)](
            *(logits, targets, floors, result, count, width, start, 1 / temperature, rows, columns),
            enable_fp_fusion=False,  # or the largest logit, less itself, would not be exactly 0
        )
    return result


@torch.library.custom_op("megarl::softmax_gradient", mutates_args=())
def gradient(
    logits: Tensor,
    targets: Tensor,
    floors: Tensor | None,
    start: int,
    temperature: float,
    whole: Tensor,
    grad_log_prob: Tensor,
    grad_entropy: Tensor | None,
) -> Tensor:
    """Return the gradient of a chunk of logits. The first arguments are those of `statistics`.

    Args:
        whole: the statistics over the whole vocabulary, [3, tokens].
        grad_log_prob, grad_entropy: [tokens].
    """
    result = torch.empty_like(logits)
    count, width = logits.shape
    rows, columns = tile_shape(width)
    if count:
        _softmax_gradient[(triton.cdiv(count, rows), triton.cdiv(width, columns))](
            *(logits, targets, floors, whole, grad_log_prob, grad_entropy, result),
            *(count, width, start, 1 / temperature, rows, columns),
        )
    return result


statistics.register_fake(_new_statistics)
gradient.register_fake(lambda logits, *_: torch.empty_like(logits))


@triton.jit
def _load_tile(logits, floors, rows, columns, is_target, inside, count, width, scale):
    """Load logits after the temperature, with those below their row's floor masked."""
    tile = tl.load(logits + rows * width + columns, inside, other=0.0).to(tl.float32) * scale
    if floors is not None:
        floor = tl.load(floors + rows, rows < count)
        tile = tl.where((tile < floor) & ~is_target, _MASKED, tile)
    return tl.where(inside, tile, _MASKED)


@triton.jit(do_not_specialize=["count", "start"])
def _softmax_statistics(
    logits, targets, floors, result, count, width, start, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = tl.load(targets + rows, rows < count, other=0) - start
    largest = tl.full((ROWS, 1), _MASKED, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)  # of exp(logit - largest)
    moment = tl.zeros((ROWS, 1), tl.float32)  # of exp(logit - largest) * (logit - largest)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < width)
        is_target = columns == target
        tile = _load_tile(logits, floors, rows, columns, is_target, inside, count, width, scale)
        new_largest = tl.maximum(largest, tl.max(tile, axis=1, keep_dims=True))
        shift = largest - new_largest
        tile -= new_largest
        mass = tl.where(inside, tl.exp(tile), 0.0)
        moment = tl.exp(shift) * (moment + shift * total)
        moment += tl.sum(mass * tile, axis=1, keep_dims=True)
        total = tl.exp(shift) * total + tl.sum(mass, axis=1, keep_dims=True)
        largest = new_largest

    has_target = (rows < count) & (target >= 0) & (target < width)
    logit = tl.load(logits + rows * width + target, has_target, other=0.0).to(tl.float32) * scale
    log_total = tl.log(total)
    log_prob = logit - largest - log_total
    tl.store(result + rows, largest + log_total, rows < count)
    tl.store(result + count + rows, tl.where(has_target, log_prob, -float("inf")), rows < count)
    tl.store(result + 2 * count + rows, log_total - moment / total, rows < count)


@triton.jit(do_not_specialize=["count", "start"])
def _softmax_gradient(
    logits, targets, floors, whole, grad_log_prob, grad_entropy, result, count, width, start, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < width)
    is_target = columns == tl.load(targets + rows, rows < count) - start
    tile = _load_tile(logits, floors, rows, columns, is_target, inside, count, width, scale)
    # The target's own log-prob has more digits, which 1 - p needs when p is near 1.
    log_probs = tl.where(
        is_target,
        tl.load(whole + count + rows, rows < count),
        tile - tl.load(whole + rows, rows < count),
    )
    probs = tl.exp(log_probs)
    grad = tl.load(grad_log_prob + rows, rows < count) * (is_target.to(tl.float32) - probs)
    if grad_entropy is not None:
        entropy = tl.load(whole + 2 * count + rows, rows < count)
        grad -= tl.load(grad_entropy + rows, rows < count) * probs * (log_probs + entropy)
    tl.store(result + rows * width + columns, grad * scale, inside)
