"""Holds all that differs between a CPU and a GPU: defaults, memory and kernels."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from megarl.compat import openmp, startup, torch_matmul
from megarl.compat.libraries import installed_version
from megarl.distributed import pinned

GIB = 2**30


_is_planning_for_gpu = False


def is_gpu() -> bool:
    """Return whether the job runs on GPUs, or is being planned for them."""
    return _is_planning_for_gpu or torch.cuda.is_available()


@contextlib.contextmanager
def planning_for_gpu(is_wanted: bool) -> Iterator[None]:
    """This context manager applies a GPU's defaults, to plan a job on a node without GPUs.

    Nothing may be computed inside the block.
    """
    global _is_planning_for_gpu
    _is_planning_for_gpu = is_wanted
    try:
        yield
    finally:
        _is_planning_for_gpu = False


def describe() -> tuple[str, float]:
    """Return this node's devices in words, such as "8 x NVIDIA H100", and one's memory in GiB."""
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return f"{torch.cuda.device_count()} x {gpu.name}", gpu.total_memory / GIB
    return f"a CPU with {psutil.cpu_count()} cores", psutil.virtual_memory().total / GIB


def current() -> torch.device:
    """Return the torch device on which this rank computes."""
    return torch.device("cuda", torch.cuda.current_device()) if is_gpu() else torch.device("cpu")


def count() -> int | None:
    """Return the number of GPUs on this node, or None on a CPU, where any number of ranks fit."""
    return torch.cuda.device_count() if is_gpu() else None


def claim(local_rank: int) -> str:
    """Bind this process to its device, and return the torch.distributed backend for it."""
    if is_gpu():
        torch.cuda.set_device(local_rank)
        return "nccl"
    _keep_freed_memory()
    openmp.spin_only_when_idle()
    return "gloo"


def _keep_freed_memory() -> None:
    # glibc hands each large block back to the kernel, so every big tensor starts with page faults.
    if sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        trim_threshold = -1  # M_TRIM_THRESHOLD
        mmap_max = -4  # M_MMAP_MAX
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def dtype(name: str) -> torch.dtype:
    """Return the torch dtype for a `model.dtype`. "auto" is bfloat16 on a GPU, else float32."""
    if name == "auto":
        return torch.bfloat16 if is_gpu() else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def has_triton(tensor: torch.Tensor) -> bool:
    """Return whether Triton kernels can run on a tensor, which must be on a GPU."""
    return tensor.is_cuda


def has_flash_attention(tensor: torch.Tensor) -> bool:
    """Return whether flash attention can run on a tensor, which must be bfloat16 on a GPU."""
    return tensor.is_cuda and tensor.dtype == torch.bfloat16


@functools.cache
def hopper_attention() -> str | None:
    """Return torch's name for the installed flash attention that is made for this GPU, if any."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        return None
    if importlib.util.find_spec("flash_attn_interface"):
        return "FA3"
    return "FA4" if installed_version("flash-attn-4") else None


def has_linear_attention_kernel(tensor: torch.Tensor) -> bool:
    """Return whether flash-linear-attention is installed and can run on the given tensor."""
    return has_flash_attention(tensor) and importlib.util.find_spec("fla") is not None


def has_fused_norm(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's device has a fused normalization kernel."""
    return tensor.is_cuda


def has_transformer_engine(dtype: torch.dtype) -> bool:
    """Return whether Transformer Engine is installed and usable, which needs bfloat16 on a GPU."""
    is_installed = importlib.util.find_spec("transformer_engine") is not None
    return is_gpu() and is_installed and dtype == torch.bfloat16


def default_microbatch_tokens() -> int:
    """Return the token budget of a micro-batch on this device, for a user who sets none."""
    return 8192 if is_gpu() else 1024


def logits_per_chunk() -> int:
    """Return how many logits (tokens x vocabulary) the trainer computes at once."""
    return 2**27 if is_gpu() else 2**23


def kept_logit_chunks() -> int:
    """Return how many chunks of float32 logits may be kept for the backward pass.

    Twice as many fit in bfloat16. The rest are recomputed.
    """
    return 4 if is_gpu() else 6


def weights_per_bucket() -> int:
    """Return how many weight elements are sent between ranks in one bucket."""
    return 2**27 if is_gpu() else 2**23


def matmul_rate(dtype: torch.dtype, seconds: float) -> float:
    """Measure the FLOP/s of large square matrix products, the peak that MFU refers to."""
    size = 8192 if is_gpu() else 1024
    generator = torch.Generator(current()).manual_seed(0)
    left, right = torch.randn(2, size, size, dtype=dtype, device=current(), generator=generator)
    ends: list[float] = []  # the first product only warms up
    while len(ends) < 2 or ends[-1] - ends[0] < seconds:
        torch_matmul.product(left, right)
        synchronize()
        ends.append(time.perf_counter())
    return 2 * size**3 * (len(ends) - 1) / (ends[-1] - ends[0])


def host_bytes(size: int) -> torch.Tensor:
    """Allocate a host buffer of `size` bytes, pinned if there is a GPU. Nothing else pins any."""
    return pinned.allocate(size) if is_gpu() else torch.empty(size, dtype=torch.uint8)


def sleep_frees_memory() -> bool:
    """Return whether vLLM can give up its memory on this device while the trainer works."""
    return is_gpu()


def synchronize() -> None:
    """Wait until the GPU has finished all queued work. On a CPU, do nothing."""
    if is_gpu():
        torch.cuda.synchronize()


def release_cached_memory() -> None:
    """Hand torch's cached GPU memory back to the driver, so that vLLM can use it."""
    if is_gpu():
        torch.cuda.empty_cache()


def used_bytes() -> int:
    """Return the bytes in use on this rank's GPU by any allocator, or on a CPU by this process."""
    if is_gpu():
        free, total = torch.cuda.mem_get_info()
        return total - free
    return int(psutil.Process().memory_info().rss)


def used_bytes_outside_torch() -> int:
    """Return the bytes of this rank's GPU that other processes, CUDA and NCCL have taken."""
    return used_bytes() - torch.cuda.memory_reserved()


def peak_memory_gib() -> float:
    """Return the most GiB that torch has held on this GPU, or on a CPU that this process has."""
    if is_gpu():
        return torch.cuda.max_memory_allocated() / GIB
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB


def engine_head_sizes() -> tuple[int, ...] | None:
    """Return the attention head sizes that vLLM has kernels for, or None for any usual one."""
    return None if is_gpu() else (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)


def prepare_libraries() -> None:
    """Set the libraries' environment variables that depend on the device and the rank.

    Calling it again changes nothing.
    """
    startup.register_operators_quickly()
    if is_gpu():
        # Engines that compile into one folder corrupt each other's files.
        root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
        own = f"rank_{os.environ['RANK']}"
        if root.name != own:
            os.environ["VLLM_CACHE_ROOT"] = str(root / own)
    else:
        # Compiling takes longer than it saves.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
        # vLLM's CPU kernel for latent attention takes one size and no prefix cache.
        os.environ.setdefault("VLLM_MLA_DISABLE", "1")


def subprocess_environment(local_ranks: range) -> dict[str, str]:
    """Return the environment variables for a vLLM subprocess that uses the given ranks' devices.

    They select the ranks' GPUs, or on a CPU the same allocator settings.
    """
    if is_gpu():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[i] if visible else str(i) for i in local_ranks]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    }
