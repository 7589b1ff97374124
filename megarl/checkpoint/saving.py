"""Puts a run's state into a checkpoint, and takes it out again. All ranks call these together."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from torch.distributed.checkpoint import CheckpointException

from megarl.builder import Job
from megarl.checkpoint import format as files
from megarl.checkpoint.format import Manifest, PoolState, Waiting
from megarl.checkpoint.manager import CheckpointManager
from megarl.checkpoint.resume import Resume, shelf_of
from megarl.config.loading import flatten
from megarl.learners.roles import Roles
from megarl.models.files import WeightReader, write_description
from megarl.observability.metrics import Metrics
from megarl.rollout.scheduler import Entry, RolloutScheduler, State
from megarl.rollout.worker import RolloutWorker
from megarl.training import state
from megarl.types import NOT_SAMPLED
from megarl.utils.errors import UserError

_COUNTERS = ("adam_steps", "skipped_in_a_row")


def save(job: Job, roles: Roles, rollout: RolloutWorker, step: int, metrics: Metrics) -> Path:
    world, shelf, actor, critic = job.world, shelf_of(job), roles.actor, roles.critic
    rollout.episodes.await_replies()  # or their tools would run again after a resume
    with _together(job, shelf):
        if world.rank == 0:
            (shelf.draft / files.TENSORS).mkdir(parents=True)
    try:
        state.save([actor, critic] if critic else [actor], shelf.draft / files.TENSORS)
    except CheckpointException as error:  # torch tells all ranks of a failed write
        _fail_together(job, shelf, _root_cause(next(iter(error.failures.values()))[0]))
    except (OSError, RuntimeError) as error:
        if not isinstance(_first_error(error), OSError) and shutil.disk_usage(shelf.folder).free:
            raise
        # Rank 0 writes some small files alone, while the others wait in a collective.
        raise _failure(job, shelf, _root_cause(error)) from None
    with _together(job, shelf):
        if rollout.mesh.coordinate.is_collector:
            groups = list(rollout.episodes.groups.values())
            files.write_groups(shelf.draft, rollout.mesh.coordinate.dp_rank, groups)
    with _together(job, shelf):
        if world.rank == 0:
            manifest = Manifest(
                step,
                actor.adam_steps,
                actor.skipped_in_a_row,
                dtype=str(job.dtype).removeprefix("torch."),
                model=WeightReader(job.spec).fingerprint(),
                data=job.prompts.fingerprint,
                config=flatten(job.config),
                metrics=metrics,
                pool=_pool_state(rollout.pool),
                critic={name: getattr(critic, name) for name in _COUNTERS} if critic else None,
            )
            write_description(shelf.draft / files.MODEL, job.spec, job.text.tokenizer)
            files.write_manifest(shelf.draft, manifest)
            shelf.publish(step, job.config.trainer.keep_checkpoints)
    return shelf.folder / f"step_{step}"


@contextmanager
def _together(job: Job, shelf: CheckpointManager) -> Iterator[None]:
    """A stage of a save that has no collective. If it fails on any rank, all ranks learn of it."""
    problem = None
    try:
        yield
    except Exception as error:  # the tokenizer's writer does not raise OSError
        problem = _root_cause(error)
    if problem := next(filter(None, job.world.all_gather(problem)), None):
        _fail_together(job, shelf, problem)


def _fail_together(job: Job, shelf: CheckpointManager, problem: str) -> NoReturn:
    failure = _failure(job, shelf, problem)
    if job.world.rank == 0:
        shelf.tidy()
    job.world.barrier()
    raise failure


def _failure(job: Job, shelf: CheckpointManager, problem: str) -> UserError:
    kept, free = shelf.published(), shutil.disk_usage(job.output_dir).free / 2**30
    left = f"{kept[-1]} is whole, and the run resumes from it." if kept else "There is no other."
    return UserError(
        f"saving a checkpoint failed: {problem}. The disk has {free:.1f} GiB free. {left}"
    )


def _first_error(error: BaseException) -> BaseException:
    # torch's writer follows a full disk with an error of its own, about a position in a file.
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return error


def _root_cause(error: BaseException) -> str:
    first = _first_error(error)
    return f"{type(first).__name__}: {first}"


def _pool_state(pool: RolloutScheduler) -> PoolState:
    groups = [
        Waiting(group, entry.born, entry.state is State.ACCEPTED, part=entry.replica)
        for group, entry in pool.entries.items()
    ]
    return PoolState(pool.cursor, pool.trained, pool.dropped, pool.replicas, groups)


def restore(resume: Resume, roles: Roles, rollout: RolloutWorker) -> None:
    manifest, saved, pool = resume.manifest, resume.manifest.pool, rollout.pool
    for model, counters in ((roles.actor, vars(manifest)), (roles.critic, manifest.critic)):
        if model and counters:
            model.adam_steps, model.skipped_in_a_row = (counters[name] for name in _COUNTERS)
            state.load(model, resume.folder / files.TENSORS)
        elif model:
            rollout.mesh.world.say("note: the checkpoint has no critic, so a new one starts")
    if not rollout.mesh.coordinate.is_collector:
        return
    pool.cursor, pool.trained, pool.dropped = saved.cursor, saved.trained, saved.dropped
    mine: dict[int, int] = {}
    for number, waiting in enumerate(saved.groups):
        # With as many replicas as before each gets its own groups, so that a run can repeat.
        replica = waiting.part if saved.parts == pool.replicas else number % pool.replicas
        status = State.ACCEPTED if waiting.accepted else State.RUNNING
        pool.entries[waiting.id] = Entry(waiting.born, replica, status)
        if replica == rollout.mesh.coordinate.dp_rank:
            mine[waiting.id] = waiting.part
    for part in sorted(set(mine.values())):
        for group in files.read_groups(resume.folder, part):
            if group.id in mine:
                rollout.episodes.groups[group.id] = group
                for sample in group.samples:
                    if sample.finish is None:
                        sample.cache_version = NOT_SAMPLED  # its KV blocks died with the engine
