"""Makes torch.cuda and torch.distributed answer as on a node with GPUs."""

import importlib
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.pretend_cuda.kernels import KernelView, gloo_groups
from tests.support.pretend_cuda.placement import DEVICE, Ambient, PythonView, registered, wait


class Stream(mock.MagicMock):
    """Also stands for events."""

    def __init__(self, *_, **__):
        super().__init__()

    def synchronize(self, *_):
        wait("synchronize")

    def _get_child_mock(self, **_):
        return Stream()


def install():
    """For the rest of the process. Call it before any process group exists."""
    # These look for GPU libraries while they are imported.
    for name in ("megatron.core", "transformers.modeling_utils", "fla.utils"):
        importlib.import_module(name)
    importlib.import_module("tests.support.cuda_operators")

    _pretend_gpus()
    _pretend_nccl()
    _hide_the_interpreter()
    run_backward = torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        with PythonView(), Ambient.at(DEVICE):  # torch leaves the mode for the backward pass
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = backward
    PythonView().__enter__()
    KernelView().__enter__()


def _hide_the_interpreter():
    """To the pretend device a Triton kernel is one launch, whatever the interpreter copies."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def hidden(*args, **kwargs):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return launch(*args, **kwargs)

    GridExecutor.__call__ = hidden


def _register(address, size, _flags):
    registered[address] = size
    return 0


def _unregister(address):
    del registered[address]
    return 0


def _pretend_gpus():
    gpu = types.SimpleNamespace(name="pretend GPU", total_memory=80 * 2**30, major=9, minor=0)
    answers = {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_properties": gpu,
        "get_device_capability": (gpu.major, gpu.minor),
        "max_memory_allocated": 0,
        "cudart": types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(
            ["set_device", "empty_cache", "manual_seed", "set_rng_state", "_lazy_call"]
        ),
        **{name: Stream() for name in ("stream", "current_stream")},
    }
    for name, answer in answers.items():
        stand_in = (lambda value: lambda *_, **__: value)(answer)
        setattr(torch.cuda, name, stand_in)
        setattr(torch.cuda.random, name, stand_in)
    torch.cuda.Stream = torch.cuda.Event = Stream
    torch.cuda.synchronize = Stream().synchronize
    torch.Tensor.record_stream = lambda *_: None


def _pretend_nccl():
    """gloo carries everything, but remembers which groups were meant to be its own."""
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def remembering(ranks=None, timeout=None, backend=None, pg_options=None, **options):
        group = new_group(ranks, timeout, "gloo", **options)
        if backend == "gloo" and isinstance(group, dist.ProcessGroup):
            gloo_groups.add(group.group_name)
        return group

    def device_for_objects(group=None):
        return "cpu" if getattr(group, "group_name", None) in gloo_groups else "cuda"

    dist.init_process_group = lambda backend=None, **options: init_process_group("gloo", **options)
    dist.new_group, dist.distributed_c10d._get_object_coll_device = remembering, device_for_objects
