"""Counts the bytes of the meta tensors that are alive, as a device's allocator would."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Tally:
    """Holds the bytes that are in use in one kind of memory, and the most since `restart`."""

    def __init__(self) -> None:
        self.now = 0
        self.peak = 0

    def restart(self) -> None:
        self.peak = self.now


class _Allocation:
    """Counts one storage in a tally, at the size that it has for the moment."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._size = 0

    def resize(self, size: int) -> None:
        tally = self._tally
        tally.now += size - self._size
        tally.peak = max(tally.peak, tally.now)
        self._size = size


class LiveBytes(TorchDispatchMode):
    """Sees the result of every operator, and counts each meta storage until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.device = Tally()
        self.host = Tally()
        self._new_storages_go_to = self.device
        self._allocations: weakref.WeakKeyDictionary[torch.UntypedStorage, _Allocation]
        self._allocations = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        """This context manager counts the meta tensors that are made in it as the host's memory."""
        self._new_storages_go_to = self.host
        try:
            yield
        finally:
            self._new_storages_go_to = self.device

    def count(self, storage: torch.UntypedStorage) -> None:
        """Count a meta storage that is new, or whose size may have changed."""
        allocation = self._allocations.get(storage)
        if allocation is None:
            allocation = _Allocation(self._new_storages_go_to)
            self._allocations[storage] = allocation
            weakref.finalize(storage, allocation.resize, 0)
        allocation.resize(storage.nbytes())

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        for output in result if isinstance(result, list | tuple) else [result]:
            if isinstance(output, torch.Tensor) and output.is_meta:
                self.count(output.untyped_storage())
        return result
