"""Stochastic rounding to bfloat16, which keeps changes that are smaller than its precision.

bfloat16 has 8 significant bits. Rounding to the nearest value therefore undoes any change of a
weight below 0.2 to 0.4%, and a LoRA adapter changes most weights by less than that. Stochastic
rounding (Gupta et al., 2015) rounds up with a probability that is proportional to the remainder, so
each weight is right on average, and a layer's output, a sum over many weights, keeps the change.
"""

import zlib

import torch

_DROPPED_VALUES = 2**16  # bfloat16 is the upper 16 bits of float32


def round_stochastically(name: str, matrix: torch.Tensor) -> torch.Tensor:
    """Round a float32 matrix to bfloat16 without bias, and the same way every time.

    The random numbers depend only on the name and on an element's row and column. They are the same
    on every rank and device, at every step, and after a resume. Values that bfloat16 can hold
    exactly do not change.

    Args:
        name: the tensor's name, which seeds the random numbers.
        matrix: [rows, columns], in float32.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = matrix.shape
    row_noise = torch.randint(_DROPPED_VALUES, (rows, 1), generator=generator, dtype=torch.int32)
    column_noise = torch.randint(
        _DROPPED_VALUES, (columns,), generator=generator, dtype=torch.int32
    )
    # The XOR is uniform and pairwise independent, and far cheaper than a draw for each element.
    bits = row_noise.to(matrix.device) ^ column_noise.to(matrix.device)
    bits += matrix.view(torch.int32)
    bits &= -_DROPPED_VALUES
    return bits.view(torch.float32).to(torch.bfloat16)
