"""Converts the FP8 and MXFP4 tensors of published models to float32."""

from collections.abc import Sequence

import torch

# The sixteen values of the format E2M1 (Open Compute Project, Microscaling Formats, 2023).
_FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_EXPONENT_BIAS = 127


def fp8(weight: torch.Tensor, scales: torch.Tensor, block: Sequence[int] | None) -> torch.Tensor:
    """Multiply an FP8 matrix by its scales, and return it in float32.

    Args:
        weight: [rows, columns].
        scales: one number for each block, for each row, or for the whole matrix.
        block: a block's rows and columns, if the model is quantised by blocks.
    """
    scales = scales.float()
    if block and scales.ndim == 2:
        for axis, size in enumerate(block):  # the last block may be a partial one
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    if scales.ndim == 1:
        scales = scales[:, None]
    return weight.float() * scales


def mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Unpack an MXFP4 matrix, and return it in float32 as [rows, groups x 32].

    Args:
        blocks: [rows, groups, 16] bytes, each with two 4-bit values.
        scales: [rows, groups], the exponent that the 32 values of a group share.
    """
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
    values = torch.tensor(_FP4_VALUES)[codes.int()]
    return torch.ldexp(values, scales.int()[..., None] - _EXPONENT_BIAS).flatten(-2)
