"""Keeps a run's checkpoints on disk, so that a kill never loses the newest one."""

import os
import re
import shutil
from collections.abc import Callable, Container
from pathlib import Path

from megarl.checkpoint.format import Damaged, Manifest, read_whole
from megarl.utils.errors import UserError


def step_of(path: Path) -> int | None:
    """Return the step in a folder name such as `step_20`, or None for any other name."""
    match = re.fullmatch(r"step_(\d+)", path.name)
    return int(match[1]) if match else None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class CheckpointManager:
    """A checkpoint manager finds, publishes and deletes the checkpoints in one run's folder.

    Only rank 0 changes the folder. Names that start with a dot are incomplete saves or deletions.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = folder / ".draft"

    def published(self) -> list[Path]:
        """Return the folders of all finished saves, oldest first."""
        found = (path for path in self.folder.glob("step_*") if step_of(path) is not None)
        return sorted(found, key=lambda path: step_of(path) or 0)

    def newest(
        self,
        warn: Callable[[str], None],
        read: Callable[[Path], Manifest] = read_whole,
        among: list[Path] | None = None,
    ) -> tuple[Path, Manifest] | None:
        """Return the newest undamaged checkpoint and its manifest, or None if none was saved.

        Args:
            warn: is told of each damaged checkpoint that is passed over.
            read: reads a folder's manifest, and raises `Damaged` if it cannot be used.
            among: the folders to choose from, oldest first. By default all published ones.

        Raises:
            UserError: if there are checkpoints and all are damaged.
        """
        problems = []
        for path in reversed(self.published() if among is None else among):
            try:
                manifest = read(path)
            except Damaged as error:
                problems.append(str(error))
            else:
                for problem in problems:
                    warn(f"warning: {problem}. Falling back to {path.name}.")
                return path, manifest
        if problems:
            raise UserError(
                f"no checkpoint can be resumed: {'; '.join(problems)}. "
                "Set trainer.resume=never to start over."
            )
        return None

    def tidy(self) -> None:
        """Finish or undo the renames and deletions of a checkpoint save that was killed."""
        for old in self.folder.glob(".replaced_step_*"):
            target = old.with_name(old.name.removeprefix(".replaced_"))
            if not target.exists():
                old.rename(target)
        for leftover in (self.draft, self.folder / ".trash", *self.folder.glob(".replaced_*")):
            shutil.rmtree(leftover, ignore_errors=True)

    def publish(self, step: int, keep: int, held: Container[int] = ()) -> Path:
        """Rename a fully written checkpoint to `step_N`, then delete all but the last `keep`.

        Args:
            held: the steps of older checkpoints that stay too.
        """
        for path in (*self.draft.rglob("*"), self.draft):
            _flush(path)
        target = self.folder / f"step_{step}"
        if target.exists():  # a stop in the next rollout saves the same step with more tokens
            target.rename(self.folder / f".replaced_{target.name}")
        self.draft.rename(target)
        _flush(self.folder)
        self.tidy()
        for old in self.published()[:-keep]:
            if step_of(old) not in held:
                shutil.rmtree(old.rename(self.folder / ".trash"))
        return target
