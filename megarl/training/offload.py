"""Offloads tensors from the device to pinned host memory, and restores them.

It works on storages, so Megatron's many views into its flat buffers stay valid.
"""

from collections.abc import Iterable

import torch

from megarl.distributed import device

Sizes = dict[torch.UntypedStorage, int]  # in bytes


class Offload:
    """Frees tensors' device memory for a while, and remembers how to bring them back.

    Each kind of tensor, such as the weights, shares one host buffer of exactly its size. Pinning is
    slow, so on a GPU the buffer is kept for the next time.
    """

    def __init__(self) -> None:
        self._dropped: Sizes = {}
        self._moved: list[tuple[str, Sizes, torch.Tensor]] = []
        self._idle_buffers: dict[str, torch.Tensor] = {}

    def move(self, kind: str, tensors: Iterable[torch.Tensor]) -> None:
        """Offload tensors to free their GPU memory. Nothing may use them until `restore`."""
        sizes = _sizes(tensors)
        if not sizes:
            return
        buffer = self._take_buffer(kind, sum(sizes.values()))
        for storage, copy in zip(sizes, buffer.split(list(sizes.values())), strict=True):
            copy.copy_(_bytes(storage), non_blocking=True)
        device.synchronize()
        for storage in sizes:
            storage.resize_(0)
        self._moved.append((kind, sizes, buffer))

    def drop(self, tensors: Iterable[torch.Tensor]) -> None:
        """Free tensors' GPU memory and lose their values. Nothing may use them until `restore`."""
        for storage, size in _sizes(tensors).items():
            self._dropped[storage] = size
            storage.resize_(0)

    def restore(self) -> None:
        """Allocate the offloaded tensors' GPU memory again, and copy back any kept values."""
        while self._dropped:
            storage, size = self._dropped.popitem()
            storage.resize_(size)
        while self._moved:
            kind, sizes, buffer = self._moved.pop()
            for storage, copy in zip(sizes, buffer.split(list(sizes.values())), strict=True):
                storage.resize_(len(copy))
                _bytes(storage).copy_(copy, non_blocking=True)
            if device.is_gpu():
                self._idle_buffers[kind] = buffer

    def _take_buffer(self, kind: str, size: int) -> torch.Tensor:
        # Only the GPU's own copies touch a buffer, and it runs them in order.
        if kind in self._idle_buffers and len(self._idle_buffers[kind]) != size:
            del self._idle_buffers[kind]  # first, so that the two are never pinned together
        if kind in self._idle_buffers:
            return self._idle_buffers.pop(kind)
        return device.host_bytes(size)


def _sizes(tensors: Iterable[torch.Tensor]) -> Sizes:
    """Return the size of each distinct storage of some tensors, unless it is offloaded already."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage: storage.nbytes() for storage in storages if storage.nbytes()}


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
