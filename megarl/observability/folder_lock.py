"""Keeps a second job out of a run's folder, while a killed job never blocks its successor."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from megarl.utils.errors import UserError

LEASE = ".lease"
LEASE_S = 5.0  # without a heartbeat, after which a job on another node counts as dead


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """This context manager locks a run's output folder, or raises if another job is using it.

    The kernel's lock holds while its process lives, even if that stalls. Some cluster file systems
    keep it within one node or have none, so the job also renews a lease, which all nodes can see.
    """
    patience_s = 1.2 * LEASE_S
    kernel_lock = filelock.FileLock(folder / ".lock", patience_s, fallback_to_soft=False)
    lease = filelock.SoftFileLease(
        folder / LEASE,
        lease_duration=LEASE_S,
        heartbeat_interval=LEASE_S / 5,
        timeout=patience_s,
    )
    with contextlib.ExitStack() as stack:
        try:
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_unused, folder)
            try:
                stack.enter_context(kernel_lock)
            except filelock.Timeout:
                raise
            except (OSError, NotImplementedError):  # this file system has no locks
                pass
            stack.enter_context(lease)
        except filelock.Timeout:
            raise UserError(
                f"trainer.output_dir: another job is running in {folder}. End it first, or choose "
                "another folder."
            ) from None
        except OSError as error:
            raise UserError(f"trainer.output_dir: cannot write there: {error}") from None
        yield


def _remove_if_unused(folder: Path) -> None:
    """Remove the output folder of a job that was refused before it wrote anything."""
    with contextlib.suppress(OSError):
        if all(path.name == ".lock" for path in folder.iterdir()):
            (folder / ".lock").unlink(missing_ok=True)
            folder.rmdir()
