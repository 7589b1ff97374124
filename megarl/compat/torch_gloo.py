"""Has all of a rank's gloo groups share one polling thread.

Each group would start its own, which wakes a hundred times a second. Megatron and vLLM make dozens
of groups, and on a virtual machine 40 idle ones took 8% of a core.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

_Gloo: Any = dist.ProcessGroupGloo


class _SharingThread(type):
    """Stands where torch expects the class, since it takes no options for a gloo group."""

    first: Any = None

    def __call__(cls, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        if cls.first is None:  # torch reads GLOO_SOCKET_IFNAME for this one
            cls.first = _Gloo(store, rank, size, timeout=timeout)
            return cls.first
        options = _Gloo._Options()
        options._devices, options._threads = cls.first.options._devices, cls.first.options._threads
        options._timeout = timeout
        return _Gloo(store, rank, size, options)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Gloo)


def share_polling_thread() -> None:
    vars(distributed_c10d)["ProcessGroupGloo"] = _SharingThread("ProcessGroupGloo", (), {})
