"""Makes megarl and Megatron take the meta device for a GPU or a CPU, for the rest of a process."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.optimizer import clip_grads
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.compat import megatron_cpu, megatron_gpu
from megarl.distributed import device
from megarl.dry_run import kernels
from megarl.dry_run.live_bytes import LiveBytes

META = torch.device("meta")


class _MetaAsCuda(TorchFunctionMode):
    """Sends `.cuda()` and `device="cuda"` to the meta device, and passes checks of its type."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0].to(META)
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return torch.empty(0, dtype=args[0].dtype).type().replace("torch.", "torch.cuda.")
        if kwargs.get("device") == "cuda":
            kwargs["device"] = META
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


class _OnesForTheHost(TorchDispatchMode):
    """Answers with ones where the host reads a meta tensor, such as a loss or a gradient's norm."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        if operator is torch.ops.aten._to_copy.default and args[0].is_meta:
            target = kwargs.get("device") or META
            if target != META:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return operator(*args, **kwargs)


def install(is_gpu: bool) -> LiveBytes:
    """Put the meta device in place of this rank's, and return the counter of its memory."""
    live = LiveBytes()
    _replace_megarls_device(is_gpu, live)
    _replace_cuda(is_gpu)
    if is_gpu:
        kernels.use_those_of_a_gpu()
    else:
        vars(F)["scaled_dot_product_attention"] = kernels.cpu_attention
    _count_resized_storages(live)
    for mode in (_MetaAsCuda(), _OnesForTheHost(), live):
        mode.__enter__()
    return live


def _replace_megarls_device(is_gpu: bool, live: LiveBytes) -> None:
    def host_bytes(size: int) -> torch.Tensor:
        with live.on_host():
            return torch.empty(size, dtype=torch.uint8, device=META)

    vars(device).update(is_gpu=lambda: is_gpu, current=lambda: META, host_bytes=host_bytes)


def _replace_cuda(is_gpu: bool) -> None:
    """Stand in for the streams, random states and checks that need a real device."""
    for owner, name, replacement in megatron_cpu.patches():
        is_of_cuda = owner in (torch.cuda, tensor_parallel.random)
        if not is_gpu or is_of_cuda or name in ("fork", "cuda_dtoh_stream"):
            setattr(owner, name, replacement)
    clip_grads.l2_norm_impl = megatron_gpu.l2_norm  # Megatron's own reads values
    vars(megatron_cpu)["cuda_names"] = contextlib.nullcontext
    vars(tensor_parallel)["model_parallel_cuda_manual_seed"] = lambda _: None
    vars(torch.cuda).update(current_device=lambda: "meta", Stream=mock.MagicMock())
    vars(sys.modules["torch.optim.adam"])["_device_dtype_check_for_fused"] = lambda *_, **__: None


def _count_resized_storages(live: LiveBytes) -> None:
    """Follow offloading, which frees a storage by resizing it, and so without any operator."""
    resize = torch.UntypedStorage.resize_

    def counted(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        live.count(storage)

    torch.UntypedStorage.resize_ = counted  # type: ignore[method-assign, assignment]
