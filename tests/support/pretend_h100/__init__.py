"""A pretend H100, on which vLLM's CPU build takes the branch that it takes on a GPU.

Real are all of vLLM's Python (the CUDA platform, the GPU worker and its model runner, the choice of
back ends) and its Triton kernels, which are interpreted. Its C++ kernels, flash attention and the
sleep allocator are stand-ins in torch. There are no CUDA graphs, streams, NCCL, FlashInfer,
Inductor or limits on memory. A trainer in the same process stays on its CPU branch.
"""

import importlib
import os
import sys

_ENVIRONMENT = {
    "VLLM_MLA_DISABLE": "0",  # megarl sets it for a CPU
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # megarl's seeded requests never reach it
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
}


def install():
    """Turn this process's CPU into the H100. Neither vLLM nor triton may be imported yet."""
    os.environ.update(_ENVIRONMENT)
    sys.modules["fla"] = None  # vLLM has its own copy, and importing this one takes seconds
    importlib.import_module("tests.support.triton_interpreter")
    # vLLM's modules look at the kernels and the platform as they are imported, hence the order.
    for name in ("kernels", "platform", "attention", "sleep", "worker"):
        importlib.import_module(f"{__name__}.{name}").install()

    from megarl.distributed import device
    from tests.support.pretend_h100.platform import H100, MEMORY

    device.is_gpu = _is_asked_by_the_engine
    device.describe = lambda: (H100.get_device_name(), MEMORY / device.GIB)


def _is_asked_by_the_engine():
    return sys._getframe(1).f_globals["__name__"].startswith("megarl.rollout.")
