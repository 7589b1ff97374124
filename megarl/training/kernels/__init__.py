"""Holds the trainer's fused GPU kernels, and decides which of them are used.

Each kernel has a switch under `actor.kernels`, and its caller keeps a version in plain torch. A
Triton kernel of ours is a `torch.library.custom_op` in the namespace `megarl`, with one launch and
a fake implementation, so that a dry run on meta tensors can count it. Importing one needs no GPU.
"""

import torch

from megarl.config.schema.training import KernelsConfig
from megarl.distributed import device
from megarl.training.kernels import hopper_attention

# A global, since patched functions of Megatron and autograd's own thread must see it too.
_switches = KernelsConfig()


def select(switches: KernelsConfig) -> None:
    """Apply the keys under `actor.kernels` to all later passes of this process."""
    global _switches
    _switches = switches
    hopper_attention.switch(switches.hopper_attention)


def is_used(name: str, tensor: torch.Tensor) -> bool:
    """Return whether `actor.kernels.NAME` is on, and the tensor's device runs Triton kernels."""
    return getattr(_switches, name) and device.has_triton(tensor)
