"""Lets Megatron run without a GPU, by patching the few functions in which it requires CUDA.

On a GPU `adapt` installs only the stand-in for Apex, and the patches of `megatron_gpu`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch.overrides import TorchFunctionMode

from megarl.compat import megatron_gpu, torch_matmul
from megarl.distributed import device


class _CpuAsCuda(TorchFunctionMode):
    """Keeps `.cuda()` and `device="cuda"` on the CPU, and passes checks of `tensor.type()`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return args[0].type().replace("torch.", "torch.cuda.")
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def cuda_names() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which Megatron's requests for CUDA tensors get CPU ones on a CPU.

    It slows each operation, so the forward and backward passes stay outside it.
    """
    return contextlib.nullcontext() if device.is_gpu() else _CpuAsCuda()


class _TorchForSchedules:
    """Stands in for `torch` in the pipeline schedules, which make a token counter on CUDA."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = "cpu"
        return torch.zeros(*args, **kwargs)


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a collective so that it is skipped if it is in place and its group has one rank."""

    def call(output: torch.Tensor, source: torch.Tensor, *, group: Any, **kwargs: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == source.data_ptr():
            return None
        return collective(output, source, group=group, **kwargs)

    return call


class _ApexWeightGradients:
    """Stands in for Apex's kernel that adds a weight's gradient to Megatron's buffer."""

    @staticmethod
    def wgrad_gemm_accum_fp32(
        inputs: torch.Tensor, grad_output: torch.Tensor, total: torch.Tensor
    ) -> None:
        factors = grad_output.flatten(0, -2), inputs.flatten(0, -2)
        torch_matmul.weight_gradient(*factors, out=total, adds=True)


class _FastProducts(TorchFunctionMode):
    """Sends `torch.matmul` to the faster CPU kernel that `torch_matmul` chooses."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.matmul, torch.Tensor.matmul) and not kwargs:
            return torch_matmul.product(*args)
        return func(*args, **kwargs or {})


def _with_fast_products(linear: Any) -> Any:
    """Wrap Megatron's autograd function of a linear layer so that large products use oneDNN."""

    def kernel(ctx: Any) -> contextlib.AbstractContextManager[Any]:
        return _FastProducts() if ctx.uses_onednn else contextlib.nullcontext()

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, *more: Any) -> Any:
            ctx.uses_onednn = torch_matmul.uses_onednn(inputs, weight)
            with kernel(ctx):
                return linear.forward(ctx, inputs, weight, *more)

        @staticmethod
        def backward(ctx: Any, *grads: torch.Tensor) -> Any:
            with kernel(ctx):
                return linear.backward(ctx, *grads)

    return Linear


def accumulates_in_place(dtype: torch.dtype, is_wanted: bool) -> bool:
    """Say whether a linear layer adds its weight's gradient straight into Megatron's buffer.

    Args:
        is_wanted: `actor.kernels.accumulation`, which concerns only a GPU.
    """
    is_possible = tensor_parallel.layers._grad_accum_fusion_available
    return is_possible and (is_wanted if device.is_gpu() else dtype == torch.float32)


def _accumulation_patches() -> list[tuple[Any, str, Any]]:
    return [
        (tensor_parallel.layers, "fused_weight_gradient_mlp_cuda", _ApexWeightGradients),
        (tensor_parallel.layers, "_grad_accum_fusion_available", True),
    ]


def patches() -> list[tuple[Any, str, Any]]:
    """List what Megatron needs replaced on a CPU: each attribute's owner, name and new value."""
    found: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *_: None),
        # Megatron 0.21 calls these two; 0.16 does not.
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "current_stream", lambda *_: torch.cpu.current_stream()),
        # The model has no dropout, so there is no random state to fork or to recompute with.
        (CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
        (tensor_parallel.random, "_get_all_rng_states", lambda: ()),
        (tensor_parallel.random, "_set_all_rng_states", lambda: None),
        *_accumulation_patches(),
        (schedules, "torch", _TorchForSchedules()),
        # Megatron's dispatcher would make a CUDA stream, which `training/dispatch.py` never uses.
        (MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream", "none"),
    ]
    for name in ("dist_reduce_scatter_func", "dist_all_gather_func"):
        collective = getattr(param_and_grad_buffer, name)
        found.append((param_and_grad_buffer, name, _unless_alone(collective)))
    for name in ("LinearWithGradAccumulationAndAsyncCommunication", "LinearWithFrozenWeight"):
        linear = getattr(tensor_parallel.layers, name)
        found.append((tensor_parallel.layers, name, _with_fast_products(linear)))
    return found


def adapt(seed: int) -> None:
    """Patch Megatron for this device, and seed it. Call once its process groups exist."""
    if device.is_gpu():
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        megatron_gpu.avoid_host_syncs()
        for owner, name, replacement in _accumulation_patches():
            setattr(owner, name, replacement)
    elif not isinstance(schedules.torch, _TorchForSchedules):
        for owner, name, replacement in patches():
            setattr(owner, name, replacement)
