"""Lets vLLM's engine start, pause and shut down inside the trainer's own process."""

import contextlib
import ctypes
import gc
import random
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from vllm import LLM
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.model_loader import dummy_loader
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from megarl.compat import vllm_cpu, vllm_sampler
from megarl.compat.noise import quiet


def start(arguments: dict[str, Any], is_gpu: bool) -> Any:
    """Create a `vllm.LLM`, without its side effects on the rest of the process."""
    vllm_sampler.keep_ties()
    for_device = contextlib.nullcontext() if is_gpu else _on_cpu()
    with quiet(), _keeping_random_state(is_gpu), for_device:
        llm = LLM(**arguments)
    # Garbage collection would destroy every process group, the trainer's included.
    llm.llm_engine.engine_core._finalizer.detach()
    if not is_gpu:
        vllm_cpu.speed_up(llm)
    return llm


@contextlib.contextmanager
def _keeping_random_state(is_gpu: bool) -> Iterator[None]:
    """This context manager saves and restores the global RNG states of Python, NumPy and torch.

    vLLM seeds all three when it starts.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if is_gpu else 0)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    with (
        # On AVX-512 the TP ranks would meet in shared memory, under a name that all jobs share
        # and that a killed job leaves taken. This sends them over gloo, as on other CPUs.
        mock.patch.object(
            CpuCommunicator, "_all_group_ranks_share_shm_group_name", lambda _: False
        ),
        # vLLM replaces this function by one that does nothing. It is put back afterwards.
        mock.patch.object(torch, "set_num_threads", torch.set_num_threads),
        # Its collections take two seconds. They are for measuring free memory, and on a CPU the
        # cache's size is given.
        mock.patch.object(gc, "collect"),
        # Random weights take a second to draw, and are replaced before anything is computed.
        mock.patch.object(dummy_loader, "initialize_single_dummy_weight", _zero_if_float),
    ):
        yield


def _zero_if_float(tensor: torch.Tensor) -> None:
    if tensor.is_floating_point():
        tensor.data.zero_()


def has_batch_in_flight(engine: Any) -> bool:
    """Say whether vLLM has launched a batch asynchronously whose tokens are not yet delivered.

    `LLMEngine` does not tell, and pausing it does not wait for that batch.
    """
    return bool(engine.engine_core.engine_core.batch_queue)


def shut_down(engine: Any, uses_sleep_allocator: bool) -> None:
    """Shut an `LLMEngine` down as vLLM does, but leave torch's default process group alive."""

    def destroy_only_vllms_world() -> None:
        parallel_state.get_world_group().destroy()
        parallel_state._WORLD = None

    engine.apply_model(_forget_reload_records)
    engine._finalizer()  # removes torch.compile's hooks, which keep the weights alive
    with (
        _retiring_sleep_allocator() if uses_sleep_allocator else contextlib.nullcontext(),
        mock.patch.object(
            parallel_state, "destroy_distributed_environment", destroy_only_vllms_world
        ),
        # Each of its collections takes a second, and our caller makes the one that is needed.
        mock.patch.object(gc, "collect"),
    ):
        engine.engine_core.engine_core.shutdown()


def _forget_reload_records(model: torch.nn.Module) -> None:
    """Clear vLLM's global references to reloaded layers, which keep their weights in memory."""
    for layer in model.modules():
        LAYERWISE_INFO.pop(layer, None)


@contextlib.contextmanager
def _retiring_sleep_allocator() -> Iterator[None]:
    """This context manager frees all GPU memory of vLLM's sleep-mode allocator, for a new engine.

    Freeing its pools would unmap a sleeping engine's memory a second time, and waking it first
    needs the memory that the trainer holds. So the pools live for ever, as mere address space.
    """
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator.get_instance()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator.allocator_and_pools))  # even past exit
    allocator.allocator_and_pools = {}
    yield
    allocator.sleep(offload_tags=())
    allocator.pointer_to_data.clear()
