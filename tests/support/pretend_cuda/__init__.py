"""A pretend CUDA device, under which the trainer's GPU branch runs on a CPU.

The numbers stay in host memory, but each storage knows where it would be. What CUDA or NCCL would
refuse raises `Refused`, and `waits` counts the places where the host would wait for the device.
It knows nothing of kernels' speed, streams, memory limits, Transformer Engine or vLLM.
"""

from tests.support.pretend_cuda.libraries import install
from tests.support.pretend_cuda.placement import Refused, waits

__all__ = ["Refused", "install", "waits"]
