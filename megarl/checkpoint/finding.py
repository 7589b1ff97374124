"""Finds the checkpoint that a user means by a path: a checkpoint's folder, or a run's."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from megarl.checkpoint.format import MANIFEST, Manifest, read_whole
from megarl.checkpoint.manager import CheckpointManager, step_of
from megarl.utils.errors import UserError


def checkpoints_at(source: Path) -> list[Path]:
    """Return the checkpoint at a path, or else the checkpoints of the run there, oldest first."""
    is_named_like_one = source.is_dir() and step_of(source) is not None
    if (source / MANIFEST).exists() or is_named_like_one:
        return [source]
    of_run = CheckpointManager(source / "checkpoints").published()
    return of_run or CheckpointManager(source).published()


def newest_whole(
    source: Path,
    checkpoints: list[Path],
    warn: Callable[[str], None],
    read: Callable[[Path], Manifest] = read_whole,
) -> tuple[Path, Manifest]:
    """Return the newest undamaged one of the checkpoints at `source`, and its manifest.

    Args:
        warn: is told of each damaged checkpoint that is passed over.
        read: reads a folder's manifest, and raises `Damaged` if it cannot be used.
    """
    if not checkpoints:
        raise UserError(f"{source} is neither a checkpoint nor a run that has one")
    found = None
    if len(checkpoints) > 1:
        with contextlib.suppress(UserError):  # its advice is on a resume; reading again raises
            found = CheckpointManager(source).newest(warn, read, among=checkpoints)
    return found or (checkpoints[-1], read(checkpoints[-1]))
