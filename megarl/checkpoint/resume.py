"""Finds the checkpoint to go on from, and checks that it belongs to this run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.checkpoint.format import Manifest, read_manifest
from megarl.checkpoint.manager import CheckpointManager
from megarl.config import Config
from megarl.config.loading import flatten
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.utils.errors import UserError

_ORDER_KEYS = ("trainer.seed", "data.shuffle")  # decide which prompt stands where
_EPISODE_KEYS = ("rollout.n", "rollout.calculate_log_probs")  # decide what a carried group holds


@dataclass(frozen=True)
class RunIdentity:
    """What a checkpoint records of its run. The fingerprints take time, so only rank 0 asks."""

    model: Callable[[], str]
    data: Callable[[], str]
    settings: dict[str, Any]  # every config key with its value
    dtype: str


@dataclass(frozen=True)
class Resume:
    folder: Path
    manifest: Manifest


def find_resume(world: World, manager: CheckpointManager, run: RunIdentity) -> Resume | None:
    """Follows `trainer.resume`. Rank 0 decides for all."""
    resume = None
    with failing_together(world):
        if world.rank == 0 and (
            resume := _find(manager, run.settings["trainer.resume"], world.say)
        ):
            _check_belongs(resume, run, world.say)
    return world.all_gather(resume)[0]


def _find(manager: CheckpointManager, choice: str, say: Callable[[str], None]) -> Resume | None:
    manager.tidy()
    # A restart repeats the first command line, but must not repeat the work done since.
    restarts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    is_restart = any(os.environ.get(name, "0") != "0" for name in restarts)
    found = manager.newest(say) if choice == "auto" or is_restart else None
    if found and choice != "auto" and found[1].config["trainer.resume"] != choice:
        found = None  # the first attempt failed before it had set this earlier run aside
    if found is None and choice not in ("auto", "never"):
        folder = Path(choice).expanduser()
        if not folder.is_dir():
            raise UserError(f"trainer.resume must be auto, never or a checkpoint, not {choice!r}")
        found = folder, read_manifest(folder)
    return Resume(*found) if found else None


def _check_belongs(resume: Resume, run: RunIdentity, say: Callable[[str], None]) -> None:
    manifest, settings = resume.manifest, run.settings
    saved = flatten(Config()) | manifest.config  # keys added since the save take their defaults
    fixed = (*_ORDER_KEYS, "model.lora.rank") + (_EPISODE_KEYS if manifest.pool.groups else ())
    fixed += ("model.lora.alpha",) if saved["model.lora.rank"] else ()
    # Carried episodes hold no scores under distillation, and SFT has no place for them.
    names = {saved["algorithm.name"], settings["algorithm.name"]}
    fixed += ("algorithm.name",) if manifest.pool.groups and names & {"sft", "distill"} else ()
    comparisons = {
        "the model (model.path)": (manifest.model, run.model()),
        "the data (data.train_files, less overlong rows)": (manifest.data, run.data()),
        **{key: (saved[key], settings[key]) for key in fixed},
    }
    for what, (then, now) in comparisons.items():
        if then != now:
            raise UserError(
                f"cannot resume {resume.folder}: {what} has changed from {then} to {now}. Undo "
                "that, or start over with trainer.resume=never or another trainer.output_dir."
            )
    say(f"resuming from {resume.folder}")
    for key, then in manifest.config.items():
        if settings.get(key, then) != then and key != "trainer.resume":
            say(f"note: {key} has changed from {then} to {settings[key]}")
