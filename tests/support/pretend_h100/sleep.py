"""A stand-in for vLLM's sleep allocator, which overwrites all that a sleeping GPU would lose."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_JUNK = 0xFF  # in every byte, this is NaN or -1


class SleepAllocator(TorchDispatchMode):
    """Has the methods and attributes of `CuMemAllocator` that vLLM and megarl use."""

    def __init__(self):
        super().__init__()
        self.pointer_to_data = weakref.WeakKeyDictionary()  # here: a storage -> its pool's tag
        self.allocator_and_pools = {}
        self._open_tags = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_literal = operator is torch.ops.aten.lift_fresh.default  # as from `torch.tensor`
        given = [] if is_literal else _storages((args, kwargs))
        for storage in _storages(result):
            if not any(storage is other for other in given):
                self.pointer_to_data.setdefault(storage, self._open_tags[-1])
        return result

    @contextlib.contextmanager
    def use_memory_pool(self, tag):
        with contextlib.nullcontext() if self._open_tags else self:
            self._open_tags.append(tag)
            try:
                yield
            finally:
                self._open_tags.pop()

    def sleep(self, offload_tags):
        self._fill(lambda tag: tag not in offload_tags, _JUNK)

    def wake_up(self, tags):
        # New pages are zero. The weights stay junk, so that one that is not loaded again shows.
        if tags is None or "kv_cache" in tags:
            self._fill(lambda tag: tag == "kv_cache", 0)

    def get_current_usage(self):
        return 0

    def _fill(self, is_chosen, byte):
        for storage, tag in list(self.pointer_to_data.items()):
            is_on_host = not storage.resizable()  # numpy shares it
            if is_chosen(tag) and not is_on_host:
                storage.fill_(byte)


def _storages(tree):
    tensors = filter(torch.is_tensor, tree_leaves(tree))
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]


def install():
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = SleepAllocator()
    CuMemAllocator.get_instance = staticmethod(lambda: allocator)
