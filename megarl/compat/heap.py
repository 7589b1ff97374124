"""Takes the page faults of a CPU trainer's memory on a spare core, while the libraries load.

The first write to a page is slow, on some virtual machines four seconds a GiB, and imports keep
only one core busy. Freed memory stays in the process (`device.claim`), so tensors get these pages.
"""

import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Iterator

_PIECE = 2**25  # bytes between two looks at whether to stop


@contextlib.contextmanager
def touching(size: int) -> Iterator[None]:
    """This context manager writes to `size` bytes of the heap in the background, and frees them.

    It stops wherever it is when the block ends. The caller should be about to need that much.
    """
    if sys.platform != "linux" or size < _PIECE:
        yield
        return
    libc = ctypes.CDLL(None)
    block = ctypes.c_void_p()
    # In this thread, since glibc gives each other thread a heap of its own.
    if libc.posix_memalign(ctypes.byref(block), mmap.PAGESIZE, ctypes.c_size_t(size)):
        yield
        return
    libc.madvise(block, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)  # as torch does for tensors
    is_over = threading.Event()

    def touch() -> None:
        for start in range(0, size, _PIECE):
            if is_over.is_set():
                return
            ctypes.memset((block.value or 0) + start, 0, min(_PIECE, size - start))

    thread = threading.Thread(target=touch, name="megarl-heap", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        libc.free(block)
