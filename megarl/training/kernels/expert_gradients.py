"""Adds the weight gradients of a layer's experts to their float32 sums, skipping idle experts.

In torch that takes two passes over memory: one to clear what is idle, and one to add.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@torch.library.custom_op("megarl::add_expert_gradients", mutates_args=["totals"])
def add_gradients(totals: Tensor, gradients: Tensor, counts: Tensor) -> None:
    """Add each expert's gradient to its total, if it had a token. Otherwise it is not even read.

    Args:
        totals: [experts, outputs, inputs], contiguous.
        gradients: of the same shape, contiguous.
        counts: the number of tokens of each expert, [experts].
    """
    size = totals.shape[1:].numel()
    _add_gradients[triton.cdiv(size, _BLOCK), len(totals)](totals, gradients, counts, size, _BLOCK)


add_gradients.register_fake(lambda totals, gradients, counts: None)


@triton.jit
def _add_gradients(totals, gradients, counts, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(1).to(tl.int64)
    if tl.load(counts + expert) > 0:
        within = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = within < SIZE
        elements = expert * SIZE + within
        gradient = tl.load(gradients + elements, inside).to(tl.float32)
        tl.store(totals + elements, tl.load(totals + elements, inside) + gradient, inside)
