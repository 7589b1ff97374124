"""Computes a checkpoint's checksums. The ranks share the work of reading its files."""

import mmap
import re
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

_PIECE_BYTES = 2**26
_THREADS = 4


def of_text(text: str) -> str:
    """Return the XXH3 hash of a text, in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(text.encode())


def of_file(path: Path) -> str:
    """Return a file's checksum: the XXH3 hash of the XXH3 hashes of its 64 MiB pieces.

    Hashing by pieces lets several threads share one large file.
    """
    size = path.stat().st_size

    def piece(start: int) -> bytes:
        length = min(_PIECE_BYTES, size - start)
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
        with mmap.mmap(file.fileno(), length, flags, mmap.PROT_READ, offset=start) as data:
            return xxhash.xxh3_64_digest(data)

    with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as threads:
        return xxhash.xxh3_64_hexdigest(b"".join(threads.map(piece, range(0, size, _PIECE_BYTES))))


def share(names: Iterable[str], rank: int, ranks: int) -> list[str]:
    """Choose the checkpoint files that one rank hashes.

    A tensor file goes to the rank that wrote it, since that rank's node has it cached.
    """

    def owner(name: str) -> int:
        writer = re.search(r"__(\d+)_\d+\.distcp$", name)
        return int(writer[1]) if writer else zlib.crc32(name.encode())

    return [name for name in names if owner(name) % ranks == rank]
