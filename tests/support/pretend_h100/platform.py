"""vLLM's CUDA platform, with an H100's properties and the CPU's tensors."""

import contextlib
import importlib
import os
from unittest import mock

import torch
from vllm import platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

MEMORY = 80 * 2**30
_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator"


def _returning(value):
    return classmethod(lambda *args, **kwargs: value)


class H100(NonNvmlCudaPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    get_device_capability = _returning(DeviceCapability(9, 0))
    get_device_name = _returning("NVIDIA H100 80GB HBM3")
    get_device_total_memory = _returning(MEMORY)
    get_current_memory_usage = _returning(0)
    get_device_communicator_cls = _returning(f"{_COMMUNICATOR}.DeviceCommunicatorBase")
    num_compute_units = _returning(132)
    device_count = _returning(8)
    current_device = _returning(torch.device("cpu"))
    is_pin_memory_available = _returning(False)
    is_integrated_gpu = _returning(False)
    is_cumem_allocator_available = _returning(True)
    manual_seed_all = _returning(None)
    set_device = _returning(None)

    @classmethod
    def apply_config_platform_defaults(cls, config):
        """Run the plain torch code that a GPU gives to Inductor.

        With the back end "eager", Dynamo traces it and vLLM splits the graph, as on a GPU.
        """
        from vllm.config import CompilationMode, CUDAGraphMode

        if config.compilation_config.backend != "eager":
            config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        config.kernel_config.enable_cutedsl_warmup = False

    @classmethod
    def get_default_ir_op_priority(cls, config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])


def with_compilation():
    """Return a context in which vLLM's config keeps an H100's compilation and CUDA graphs.

    No engine can start in it.
    """
    real = NonNvmlCudaPlatform.apply_config_platform_defaults
    return mock.patch.object(H100, "apply_config_platform_defaults", real)


def install():
    platforms._current_platform = H100()
    platforms.vllm_version_matches_substr = lambda _: False  # a CPU build would disable Triton
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # lets Triton have no driver
        assert importlib.import_module("vllm.triton_utils").HAS_TRITON
    importlib.import_module("vllm.v1.worker.cpu.shm")  # vLLM's stand-ins for streams and events

    accelerator = torch.accelerator
    accelerator.get_memory_info = lambda *_: (MEMORY, MEMORY)
    accelerator.current_device_index = lambda: 0
    accelerator.device_index = lambda *_: contextlib.nullcontext()
    accelerator.memory_stats = lambda *_: {}
    accelerator.memory_reserved = lambda *_: 0
    accelerator.max_memory_allocated = lambda *_: 0
    accelerator.empty_host_cache = lambda: None
    torch.cuda.get_device_capability = lambda *_: H100.get_device_capability()
    torch.cuda.is_current_stream_capturing = lambda: False
