"""Finds the checkpoint to resume from, and checks that it belongs to this run."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.checkpoint.format import Damaged, Manifest, damage, read_manifest
from megarl.checkpoint.identity import RunIdentity
from megarl.checkpoint.manager import CheckpointManager
from megarl.checkpoint.migrations.manifest import corrections_since
from megarl.checkpoint.origin import Origin, read_origin
from megarl.config import Config, scrubbed_settings, stored_settings
from megarl.distributed.world import World
from megarl.utils.errors import SharedUserError, UserError

# Keys that a resume may not change, also within a task. These decide which prompt stands where:
_ORDER_KEYS = ("trainer.seed", "data.shuffle", "data.train_weights", "data.skip_rows", "weight")
# These decide which tensors are trained:
_MODEL_KEYS = ("model.lora.rank", "model.vision.train")
_ADAPTER_KEYS = ("model.lora.alpha", "model.lora.experts")
# And these what a carried group holds:
_EPISODE_KEYS = (
    "rollout.n",
    "rollout.calculate_log_probs",
    "model.vision.min_pixels",
    "model.vision.max_pixels",
    "model.vision.split",
)
# These only say where a job finds its first checkpoint, so a change needs no note.
_STARTING_KEYS = ("trainer.resume", "trainer.fork_from")

Comparison = tuple[str, Any, Any]  # what is compared, its saved value and its current one


@dataclass(frozen=True)
class Resume:
    """Identifies the checkpoint from which a run resumes, or a fork starts.

    Attributes:
        origin: where the run came from, if it is a fork.
        is_original: the checkpoint is the one that `trainer.fork_from` names.
    """

    folder: Path
    manifest: Manifest
    origin: Origin | None = None
    is_original: bool = False


def find_resume(world: World, manager: CheckpointManager, choice: str) -> Resume | None:
    """Find the undamaged checkpoint that `choice`, the value of `trainer.resume`, asks for.

    Rank 0 lists the checkpoints, and all ranks check the files.
    """
    if world.rank == 0:
        manager.tidy()
    try:
        return _find(world, manager, choice)
    except UserError as error:
        raise SharedUserError(str(error)) from None


def check_belongs(resume: Resume, run: RunIdentity, world: World) -> None:
    """Refuse a checkpoint whose model, data or row order differs, and list other changed keys."""
    manifest = resume.manifest
    change = model_change(manifest, run)
    if change:
        raise UserError(
            f"cannot resume {resume.folder}: {change}. Undo that, or start over with "
            "trainer.resume=never or another trainer.output_dir."
        )
    change = _first_change(_stream_comparisons(manifest, run, world.size))
    if change:
        raise UserError(
            f"cannot resume {resume.folder}: {change}. Undo that. Or go on from there as a new "
            f"run, with trainer.fork_from={resume.folder} and another trainer.output_dir, or start "
            "over with trainer.resume=never."
        )
    world.say(f"resuming from {resume.folder}")
    name_changes(manifest, run, world)


def model_change(manifest: Manifest, run: RunIdentity) -> str | None:
    """Describe the first difference, if any, by which a checkpoint's weights do not fit a run."""
    return _first_change(_model_comparisons(manifest, run))


def name_changes(manifest: Manifest, run: RunIdentity, world: World) -> None:
    """Print a note on each key, and each rule of megarl's, that has changed since a checkpoint."""
    for key, then in scrubbed_settings(manifest.config).items():
        if run.settings.get(key, then) != then and key not in _STARTING_KEYS:
            world.say(f"note: {key} has changed from {then} to {run.settings[key]}")
    for correction in corrections_since(manifest.format, manifest.config):
        world.say(f"note: {correction}")


def read_together(world: World, folder: Path) -> Manifest:
    """Return a checkpoint's manifest on all ranks, which share the work of checking its files."""
    found: Manifest | UserError
    found = UserError(f"trainer.resume must be auto, never or a checkpoint, not {str(folder)!r}")
    if world.rank == 0 and folder.is_dir():
        try:
            found = read_manifest(folder)
        except UserError as error:
            found = error
    found = world.all_gather(found)[0]
    if isinstance(found, UserError):
        raise found
    for problem in world.all_gather(damage(folder, found, world.rank, world.size)):
        if problem:
            raise Damaged(problem)
    return found


def _find(world: World, manager: CheckpointManager, choice: str) -> Resume | None:
    read = functools.partial(read_together, world)
    # A restart repeats the first command line, but must not repeat the work done since.
    restarts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    is_restart = any(os.environ.get(name, "0") != "0" for name in restarts)
    published = manager.published() if world.rank == 0 and (choice == "auto" or is_restart) else []
    found = manager.newest(world.say, read, among=world.all_gather(published)[0])
    # Under another `resume`, the first attempt failed before it had set that earlier run aside.
    if found and choice in ("auto", found[1].config["trainer.resume"]):
        return _with_origin(world, *found)
    if choice in ("auto", "never"):
        return None
    folder = Path(choice).expanduser()
    return _with_origin(world, folder, read(folder))


def _with_origin(world: World, folder: Path, manifest: Manifest) -> Resume:
    origin = read_origin(folder) if world.rank == 0 else None
    return Resume(folder, manifest, world.all_gather(origin)[0])


def _first_change(comparisons: Iterator[Comparison]) -> str | None:
    for what, then, now in comparisons:
        if then != now:
            return f"{what} has changed from {then} to {now}"
    return None


def _saved_settings(manifest: Manifest) -> dict[str, Any]:
    return stored_settings(Config()) | scrubbed_settings(manifest.config)  # new keys: defaults


def _model_comparisons(manifest: Manifest, run: RunIdentity) -> Iterator[Comparison]:
    """Yield all that decides which tensors a checkpoint holds, and what they mean."""
    saved = _saved_settings(manifest)
    yield "the model (model.path)", manifest.model, run.model()
    if manifest.adapter:  # the KL reference is read from it again
        yield "the starting adapter (model.lora.adapter)", manifest.adapter, run.adapter
    fixed: tuple[str, ...] = _MODEL_KEYS
    if saved["model.lora.rank"]:
        fixed += _ADAPTER_KEYS
    for key in fixed:
        yield key, saved[key], run.settings[key]


def _stream_comparisons(manifest: Manifest, run: RunIdentity, ranks: int) -> Iterator[Comparison]:
    """Yield all else that a resume must not change, and a fork may."""
    saved = _saved_settings(manifest)
    yield "the list of tasks", [task.name for task in manifest.pool.tasks], run.tasks
    yield "the data (data.train_files, less overlong rows)", manifest.data, run.data

    fixed: tuple[str, ...] = _ORDER_KEYS
    if manifest.pool.groups:
        fixed += _EPISODE_KEYS
        if not run.can_carry(saved["algorithm.name"]):
            fixed += ("algorithm.name",)
    for prefix in ("", *(f"tasks.{name}." for name in run.tasks)):
        for key in fixed:
            yield prefix + key, saved.get(prefix + key), run.settings.get(prefix + key)

    if manifest.columns is not None:
        for name in filter(run.is_column_read, sorted(manifest.columns | run.columns)):
            what = f"the data (data.train_files, column {name})"
            yield what, _checksum_text(manifest.columns, name), _checksum_text(run.columns, name)
    if len(manifest.states) > 1:
        yield "the number of ranks, each with its own run.state,", len(manifest.states), ranks


def _checksum_text(columns: dict[str, int], name: str) -> str:
    return f"checksum {columns[name]:08x}" if name in columns else "absent"
