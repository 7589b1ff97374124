"""Divides a matrix into the tiles that the programs of a Triton kernel work on."""

import triton
from torch import Tensor

_TILE_ELEMENTS = 2048  # 16 for each thread of four warps
_WIDEST = 1024


def tile_shape(width: int, widest: int = _WIDEST) -> tuple[int, int]:
    """Return the rows and columns of a tile over rows of `width` elements. Both are powers of 2."""
    columns = min(triton.next_power_of_2(width), widest)
    return max(_TILE_ELEMENTS // columns, 1), columns


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Return a tensor whose last dimension is contiguous. Only another kind is copied."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
