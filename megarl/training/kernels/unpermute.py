"""Sums the outputs of each token's experts in one pass over memory, without atomic adds.

Megatron's fused version needs Transformer Engine.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape


def _new_sums(rows: Tensor, places: Tensor) -> Tensor:
    return rows.new_empty(len(places), rows.shape[1])


@torch.library.custom_op("megarl::unpermute", mutates_args=())
def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Return the sum of each token's rows, [tokens, hidden], taken in float32 and rounded once.

    Args:
        rows: [tokens x copies, hidden], contiguous.
        places: the indices of each token's rows, [tokens, copies], contiguous.
    """
    sums = _new_sums(rows, places)
    count, hidden = sums.shape
    height, width = tile_shape(hidden)
    grid = triton.cdiv(count, height), triton.cdiv(hidden, width)
    _sum_rows[grid](rows, places, sums, count, hidden, places.shape[1], height, width)
    return sums


sum_rows.register_fake(_new_sums)


@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    rows,
    places,
    sums,
    count,
    HIDDEN: tl.constexpr,
    COPIES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    tokens = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (tokens < count) & (columns < HIDDEN)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for copy in tl.static_range(COPIES):
        place = tl.load(places + tokens * COPIES + copy, tokens < count, other=0)
        total += tl.load(rows + place * HIDDEN + columns, inside, other=0.0).to(tl.float32)
    tl.store(sums + tokens * HIDDEN + columns, total, inside)
