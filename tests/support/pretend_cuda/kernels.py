"""What CUDA's kernels and NCCL's collectives accept, and which of them make the host wait."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend_cuda.placement import (
    DEVICE,
    Ambient,
    Refused,
    is_on_device,
    put,
    tensors_in,
    wait,
)

gloo_groups = set()  # by name. All other groups would be NCCL's.
# The host needs these kernels' results, if only for the size of the output.
_READ_BACK = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class KernelView(TorchDispatchMode):
    """Sees every operator, in the backward pass too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            inputs = tensors_in(args, kwargs)
            on_host = [tensor for tensor in inputs if not is_on_device(tensor)]
            uses_device = len(on_host) < len(inputs)
            if any(t.numel() and not t.untyped_storage().nbytes() for t in inputs):
                raise Refused(f"{name} reads memory that was freed")
            if operator.namespace == "c10d":
                _check_collective(name, args, on_host, uses_device)
            elif name != "copy_":  # the one kernel that joins the two; Python's view counts it
                if uses_device:
                    _check_kernel(name, args, kwargs, on_host)
                if uses_device or (not inputs and Ambient.place == DEVICE):
                    return put(operator(*args, **kwargs), DEVICE)
            return operator(*args, **kwargs)


def _check_collective(name, args, on_host, uses_device):
    boxes = (a for a in args if isinstance(a, torch.ScriptObject))
    group = next(box for box in boxes if "ProcessGroup" in box._type().qualified_name())
    if dist.ProcessGroup.unbox(group).group_name in gloo_groups:
        if uses_device:
            wait("gloo")
    elif on_host and name != "barrier":
        raise Refused(f"{name} sends a host tensor over NCCL")


def _check_kernel(name, args, kwargs, on_host):
    if name in _READ_BACK or (name == "repeat_interleave" and "output_size" not in kwargs):
        wait(name)
    if name == "_varlen_attn":
        _check_attention(args[0])
    if name in _INDEXING and is_on_device(args[0]):
        indices = tensors_in(args[1])
        becomes_masked_fill = name != "index" and args[2].numel() == 1
        has_mask = any(index.dtype == torch.bool for index in indices) and not becomes_masked_fill
        if has_mask or not all(map(is_on_device, indices)):
            wait("indexing")
        on_host = [tensor for tensor in on_host if not any(tensor is i for i in indices)]
    written = args[0] if name.endswith("_") else None
    # A host tensor without dimensions passes for a number.
    if any(tensor.ndim or tensor is written for tensor in on_host):
        raise Refused(f"{name} mixes tensors on the host and on the device")


def _check_attention(query):
    if query.dtype != torch.bfloat16:
        raise Refused("flash attention needs 16-bit values")
    if query.shape[-1] % 8 or query.shape[-1] > 256:
        raise Refused("flash attention has no kernel for these heads")
