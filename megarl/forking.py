"""Finds the checkpoint that a run starts from: its own, or the one that `trainer.fork_from` names.

A fork only reads its original. checkpoint/fork.py decides what it keeps.
"""

import functools
from dataclasses import replace
from pathlib import Path

from megarl.batch_sources import planned_steps
from megarl.build import Job
from megarl.checkpoint.finding import checkpoints_at, newest_whole
from megarl.checkpoint.fork import Fork
from megarl.checkpoint.identity import RunIdentity
from megarl.checkpoint.origin import Origin, read_origin
from megarl.checkpoint.resume import (
    Resume,
    check_belongs,
    find_resume,
    model_change,
    name_changes,
    read_together,
)
from megarl.config import TrainerConfig
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.observability.ledger import LEDGER
from megarl.observability.run_folder import CONFIG, METRICS, RunFolder
from megarl.utils.errors import SharedUserError, UserError

_LEVELS_BELOW_RUN = 4  # the deepest that a run keeps a checkpoint: earlier/1/checkpoints/step_5


def protect_original(trainer: TrainerConfig, folder: RunFolder) -> None:
    """Refuse a fork whose `trainer.output_dir` is its original's or another run's.

    This only reads, and comes before the folder is locked.
    """
    if not trainer.fork_from:
        return
    checkpoints = folder.checkpoints.published()
    own = read_origin(checkpoints[-1] if checkpoints else folder.path)
    is_this_fork = own is not None and own.is_named_by(trainer.fork_from)
    if is_this_fork and checkpoints and trainer.resume != "never":
        return

    source = Path(trainer.fork_from).expanduser().resolve()
    original = _run_around(source) or source
    if original.exists() and folder.path.resolve().is_relative_to(original):
        raise UserError(
            f"trainer.output_dir={trainer.output_dir} would write into {original}, which "
            "trainer.fork_from comes from. A fork leaves that as it is: give it another "
            "trainer.output_dir."
        )
    # That run may be the original of a copied checkpoint, so trainer.resume=never is no licence.
    if not is_this_fork and (checkpoints or (folder.path / METRICS).exists()):
        raise UserError(
            f"trainer.output_dir={trainer.output_dir} holds a run that is no fork of "
            f"{trainer.fork_from}. Give the fork another trainer.output_dir."
        )


def find_start(world: World, trainer: TrainerConfig, folder: RunFolder) -> Resume | None:
    """Find the checkpoint to resume from, or for a fork that has none yet, its original's."""
    resume = find_resume(world, folder.checkpoints, trainer.resume)
    if not trainer.fork_from:
        return resume
    if resume is None:
        return _find_original(world, trainer.fork_from)
    if not (resume.origin and resume.origin.is_named_by(trainer.fork_from)):
        raise SharedUserError(
            f"trainer.resume names {resume.folder}, which is not of a fork from "
            f"trainer.fork_from={trainer.fork_from}. To fork, set trainer.resume=auto."
        )
    return resume


def fitted(resume: Resume, job: Job, run: RunIdentity) -> Resume:
    """Return what a job takes from its first checkpoint, and tell its tasks what is done."""
    if resume.is_original:
        resume = _fork(resume, job, run)
    if resume.origin:
        for task in job.tasks:
            task.prompts.done = frozenset(resume.origin.done.get(task.name, ()))
    return resume


def check_start(resume: Resume, run: RunIdentity, world: World) -> None:
    """Say how a job goes on from its first checkpoint, or refuse one that is not the run's."""
    if not resume.is_original:
        check_belongs(resume, run, world)
        return
    assert resume.origin is not None
    lines = [f"forking from {resume.folder}. The new run", *resume.origin.notes]
    world.say("\n  ".join(lines))
    name_changes(resume.manifest, run, world)


def _find_original(world: World, fork_from: str) -> Resume:
    source = Path(fork_from).expanduser()
    checkpoints = world.all_gather(checkpoints_at(source) if world.rank == 0 else [])[0]
    read = functools.partial(read_together, world)
    try:
        checkpoint, manifest = newest_whole(source, checkpoints, world.say, read)
    except UserError as error:
        raise SharedUserError(f"trainer.fork_from: {error}") from None
    origin = None
    if world.rank == 0:
        place = checkpoint.resolve()
        run = _run_around(place) or Path(manifest.config["trainer.output_dir"]).expanduser()
        origin = Origin(str(run.resolve()), str(place), manifest.step, fork_from)
        earlier = read_origin(checkpoint)
        if earlier:
            origin.done = earlier.done
    return Resume(checkpoint, manifest, world.all_gather(origin)[0], is_original=True)


def _run_around(path: Path) -> Path | None:
    """Return the folder of the run that a path is or lies in. A copied checkpoint has none."""
    for folder in (path, *path.parents[:_LEVELS_BELOW_RUN]):
        if (folder / LEDGER).exists():
            return folder
    # The earliest runs have no ledger.
    for folder in (path, *path.parents[:2]):
        if (folder / CONFIG).exists() and (folder / METRICS).exists():
            return folder
    return None


def _fork(original: Resume, job: Job, run: RunIdentity) -> Resume:
    assert original.origin is not None
    saved = original.manifest
    with failing_together(job.world):
        change = model_change(saved, run) if job.world.rank == 0 else None
        if change:
            raise UserError(
                f"cannot fork from {original.folder}: {change}, so its tensors do not fit. Undo "
                f"that. Or run `megarl export {original.folder} FOLDER`, and start a new run with "
                "model.path=FOLDER."
            )
        for task in job.tasks:
            # An old run's own rows go on although a new run would refuse them. Other rows do not.
            doubts = list(task.prompts.all_rows.doubts.values())
            if doubts and task.prompts.fingerprint != saved.data:
                raise UserError(doubts[0])
    fork = Fork(job, run, saved, original.origin)
    if planned_steps(job, saved.step, fork.manifest.pool.trained) <= saved.step:
        trainer = job.config.trainer
        key = "trainer.steps" if trainer.steps else "trainer.epochs"
        if trainer.steps and trainer.steps > saved.step:
            key = "trainer.max_epochs"
        raise SharedUserError(
            f"the fork would train nothing: it goes on after step {saved.step} of "
            f"{original.folder}, and {key} counts from the original's start. Raise that key."
        )
    return replace(original, manifest=fork.manifest, origin=fork.origin)
