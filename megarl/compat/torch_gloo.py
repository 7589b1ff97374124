"""Makes all gloo process groups of a rank share one polling thread.

Each group would start its own, which wakes a hundred times a second. Megatron and vLLM make dozens
of groups, and on a virtual machine 40 idle ones took 8% of a core. GPU jobs have gloo groups too.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

_Gloo: Any = dist.ProcessGroupGloo


class _SharedDeviceFactory(type):
    """Replaces the class `ProcessGroupGloo`, since `new_group` passes no options to a gloo group.

    The thread belongs to a gloo "device", so later groups reuse the first group's devices.
    """

    first: Any = None

    def __call__(cls, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        if cls.first is None:  # torch reads GLOO_SOCKET_IFNAME for this one
            cls.first = _Gloo(store, rank, size, timeout=timeout)
            return cls.first
        options = _Gloo._Options()
        options._devices = cls.first.options._devices
        options._threads = cls.first.options._threads
        options._timeout = timeout
        return _Gloo(store, rank, size, options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Gloo)


_factory = _SharedDeviceFactory("ProcessGroupGloo", (), {})


def share_polling_thread() -> None:
    """Make the gloo process groups that are created from now on share one polling thread."""
    vars(distributed_c10d)["ProcessGroupGloo"] = _factory
