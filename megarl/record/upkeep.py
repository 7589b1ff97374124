"""Keeps a run's record within its bounds, and rewinds it when the run goes back to a checkpoint.

Only rank 0 calls this, and only for steps that no rank is still writing.
"""

import shutil
from pathlib import Path

from megarl.record import episodes, updates
from megarl.record.files import (
    CRASH,
    EPISODES,
    RECORD,
    TOKENIZER,
    UPDATES,
    names_in,
    numbered_steps,
    size_of,
)
from megarl.record.retention import Retention


def rewind(run: Path, step: int, target: Path | None = None) -> None:
    """Take the later steps out of a run's record, and give them to the run `target` if any."""
    (run / CRASH).unlink(missing_ok=True)
    for draft in (run / RECORD).rglob(".*.draft"):
        draft.unlink()
    episodes.split_off(run, step, target)
    for later in numbered_steps(run / UPDATES):
        if later > step and target:
            (target / UPDATES).mkdir(parents=True, exist_ok=True)
            updates.folder_of(run, later).rename(updates.folder_of(target, later))
        elif later > step:
            shutil.rmtree(updates.folder_of(run, later))
    if target and (target / RECORD).exists() and (run / TOKENIZER).exists():
        shutil.copy(run / TOKENIZER, target / TOKENIZER)


class Upkeep:
    """Merges the record's small files, and removes what is no longer needed or does not fit.

    It remembers sizes, so that it asks the file system only about new files.
    """

    def __init__(self, run: Path, max_bytes: float) -> None:
        self._run = run
        self._max_bytes = max_bytes
        self._update_sizes: dict[int, int] = {}  # by step
        self._episode_sizes: dict[str, int] = {}  # by file name
        self._merged_blocks = 0

    def tidy(self, last_step: int, retention: Retention) -> bool:
        """Tidy the steps up to `last_step`. Return whether the bound has cost a needed update."""
        run = self._run
        blocks = last_step // episodes.STEPS_IN_A_BLOCK
        if blocks > self._merged_blocks:
            episodes.merge_parts(run, last_step)
            self._merged_blocks = blocks
        self._episode_sizes = {
            name: self._episode_sizes.get(name) or (run / EPISODES / name).stat().st_size
            for name in names_in(run / EPISODES)
        }
        for step in numbered_steps(run / UPDATES):
            if step <= last_step and step not in self._update_sizes:
                self._update_sizes[step] = size_of(updates.folder_of(run, step))

        room = self._max_bytes - sum(self._episode_sizes.values())
        removed = retention.to_remove(self._update_sizes, room)
        for step in removed:
            del self._update_sizes[step]
            shutil.rmtree(updates.folder_of(run, step), ignore_errors=True)
        for file in episodes.episode_files(run) if room < 0 else ():
            if room < 0:
                room += self._episode_sizes.pop(file.path.name, 0)
                file.path.unlink()
        return any(retention.need_for(step) >= 3 for step in removed)
