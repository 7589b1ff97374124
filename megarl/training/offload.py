"""Offloads tensors from the device to pinned host memory, and restores them.

It works on storages, so Megatron's many views into its flat buffers stay valid.
"""

from collections.abc import Iterable

import torch

from megarl.distributed import device


class Offload:
    """Frees tensors' device memory for a while, and remembers how to bring them back."""

    def __init__(self) -> None:
        self._away: list[tuple[torch.UntypedStorage, int, torch.Tensor | None]] = []

    def move(self, tensors: Iterable[torch.Tensor], keep_values: bool = True) -> None:
        """Offload tensors to free their GPU memory. Nothing may use them until `restore`."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            size = storage.nbytes()
            if size:  # 0 if another view of it was offloaded already
                copy = device.host_bytes(size).copy_(_bytes(storage)) if keep_values else None
                self._away.append((storage, size, copy))
                storage.resize_(0)

    def restore(self) -> None:
        """Allocate the offloaded tensors' GPU memory again, and copy back any kept values."""
        while self._away:
            storage, size, copy = self._away.pop()
            storage.resize_(size)
            if copy is not None:
                _bytes(storage).copy_(copy, non_blocking=True)


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
