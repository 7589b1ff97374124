"""Writes a report again and again while the jobs of its runs go on."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from megarl.observability.folder_lock import LEASE, LEASE_S

RELOAD_S = 10.0
_POLL_S = 2.0
_REST = 10  # times as long as a page took to write, so that the job keeps its cores
# A job renews its lease every second. Another node's file system may show that a minute later.
_PATIENCE_S = 15 * LEASE_S


def has_job(folder: Path) -> bool:
    """Tell whether a job has a run's folder, or had it until it was killed."""
    return (folder / LEASE).exists()


def follow(folders: Sequence[Path], write: Callable[[], None]) -> None:
    """Call `write` at once and after new steps, and return when no job has any of the folders.

    It only watches the jobs' leases. Trying their locks could keep a starting job out.
    """
    leases = None
    renewed_at = 0.0
    written = None
    rested_at = 0.0
    while any(map(has_job, folders)):
        now = time.monotonic()
        current = [_version(folder / LEASE) for folder in folders]
        if current != leases:
            leases = current
            renewed_at = now
        elif now - renewed_at > _PATIENCE_S:
            return
        # A step's record is written in the background, and may come after its metrics.
        watched = ("metrics.jsonl", "record/episodes", "record/updates")
        current = [_version(folder / name) for folder in folders for name in watched]
        if current != written and now >= rested_at:
            write()
            written = current
            rested_at = now + max((1 + _REST) * (time.monotonic() - now), RELOAD_S)
        time.sleep(_POLL_S)


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
