"""Pins host memory of an exact size, outside torch's allocator.

That allocator rounds each block up to a power of two and never frees it, which for a trainer's
state would take up to twice the memory.
"""

import mmap
import weakref

import numpy as np
import torch

from megarl.utils.errors import UserError

# torch's cache serves blocks up to this size: it has them at once, and never makes the host wait.
LARGEST_CACHED_BLOCK = 2**26


def allocate(size: int) -> torch.Tensor:
    """Return `size` pinned bytes. They may be dropped while a copy to or from them is running."""
    if size <= LARGEST_CACHED_BLOCK:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    pages = mmap.mmap(-1, size)  # shared pages, which a fork does not copy
    array = np.frombuffer(pages, dtype=np.uint8)
    address = array.ctypes.data
    status = int(torch.cuda.cudart().cudaHostRegister(address, size, 0))
    if status:
        raise UserError(
            f"CUDA could not pin {size / 2**30:.1f} GiB of host memory (error {status}). Give the "
            "job more host memory, or turn off actor.offload or actor.optimizer_offload."
        )
    # The array lives as long as any view of the tensor, and the pages until they are unpinned.
    weakref.finalize(array, _unpin, address, pages).atexit = False
    return torch.from_numpy(array)


def _unpin(address: int, _pages: mmap.mmap) -> None:
    torch.cuda.synchronize()  # torch tracks copies in flight only for its own blocks
    torch.cuda.cudart().cudaHostUnregister(address)
