"""Sums the gradients of the branches' copies of a shared key or value, in one pass.

torch's `index_add_` would need float32 copies of both tensors, and adds in no fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape


def _new_sums(copies: Tensor, positions: Tensor, *_: object) -> Tensor:
    return copies.new_empty(len(positions), *copies.shape[1:])


@torch.library.custom_op("megarl::branch_sum", mutates_args=())
def branch_sum(copies: Tensor, positions: Tensor, subtrees: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    """Return each token's sum over its copies, which is taken in float32, [tokens, heads, dim].

    Args:
        copies: each segment's history and then its own tokens, contiguous, [keys, heads, dim].
        positions: each token's position in its sequence, and so among a segment's keys, [tokens].
        subtrees: the first segment that has each token, and one past the last, [2, tokens].
        cu_seqlens_k: where each segment's keys start, [segments + 1].
    """
    sums = _new_sums(copies, positions)
    width = copies.shape[1:].numel()
    rows, columns = tile_shape(width)
    _branch_sum[(triton.cdiv(len(sums), rows), triton.cdiv(width, columns))](
        copies, positions, subtrees, cu_seqlens_k, sums, len(sums), width, rows, columns
    )
    return sums


branch_sum.register_fake(_new_sums)


@triton.jit(do_not_specialize=["count"])
def _branch_sum(
    copies, positions, subtrees, cu_seqlens_k, sums, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    position = tl.load(positions + rows, rows < count, other=0).to(tl.int64)
    first = tl.load(subtrees + rows, rows < count, other=0)
    branches = tl.load(subtrees + count + rows, rows < count, other=0) - first
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for branch in range(tl.max(branches)):
        has_copy = branch < branches
        place = tl.load(cu_seqlens_k + first + branch, has_copy, other=0) + position
        inside = has_copy & (columns < WIDTH)
        total += tl.load(copies + place * WIDTH + columns, inside, other=0.0).to(tl.float32)
    tl.store(sums + rows * WIDTH + columns, total, (rows < count) & (columns < WIDTH))
