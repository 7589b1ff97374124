"""Puts a run's state into a checkpoint, and takes it out again."""

import functools
import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from torch.distributed.checkpoint import CheckpointException

from megarl.checkpoint import checksums, episodes
from megarl.checkpoint.format import MODEL, TENSORS, Manifest, file_names, write_manifest
from megarl.checkpoint.identity import RunIdentity
from megarl.checkpoint.manager import CheckpointManager
from megarl.checkpoint.origin import Origin, write_origin
from megarl.checkpoint.resume import Resume
from megarl.distributed.world import World
from megarl.types import Metrics, Stream
from megarl.utils.errors import SharedUserError, UserError

if TYPE_CHECKING:
    from megarl.policy import Policy
    from megarl.trainable import Trainable
    from megarl.training.engine import TrainEngine


@dataclass
class Checkpointer:
    """Saves and restores a run's policy, critic and data cursor. All ranks call it together."""

    world: World
    manager: CheckpointManager
    identity: RunIdentity
    policy: "Policy"
    critic: "Trainable | None"
    stream: Stream
    describe_model: Callable[[Path], None]  # writes its config and tokenizer into a folder
    keep: int
    origin: Origin | None = None  # of a fork, which `restore` learns

    def save(
        self, step: int, metrics: Metrics, state: dict[str, Any], held: Container[int] = ()
    ) -> None:
        """Write a checkpoint after this step.

        Args:
            state: this rank's `Run.state`.
            held: on rank 0, the steps of old checkpoints that must not be deleted.
        """
        draft = self.manager.draft
        is_writer = self.world.rank == 0
        actor = self.policy.engine
        critic = self.critic.engine if self.critic else None
        stream_state, parts = self.stream.snapshot()
        with self._on_all_ranks_or_none():
            if is_writer:
                (draft / TENSORS).mkdir(parents=True)
        self._save_tensors([actor, critic] if critic else [actor])
        with self._on_all_ranks_or_none():
            for part, groups in parts.items():
                episodes.write_groups(draft, part, groups)
        summed = self._checksums()
        states = self.world.gather(state)
        with self._on_all_ranks_or_none():
            if is_writer:
                manifest = Manifest(
                    step,
                    actor.optimizer.steps,
                    actor.skipped_in_a_row,
                    dtype=self.identity.dtype,
                    model=self.identity.model(),
                    data=self.identity.data,
                    config=self.identity.settings,
                    metrics=metrics,
                    pool=stream_state,
                    critic=_counters(critic) if critic else None,
                    checksums=summed,
                    columns=self.identity.columns,
                    adapter=self.identity.adapter,
                    policy=self.policy.counters,
                    states=[state] if all(other == state for other in states) else states,
                )
                self.describe_model(draft / MODEL)
                if self.origin:
                    write_origin(draft, self.origin)
                write_manifest(draft, manifest)
                self.manager.publish(step, self.keep, held)

    def restore(self, resume: Resume) -> dict[str, Any]:
        """Restore the models and data cursor from a checkpoint. Return this rank's `Run.state`."""
        manifest = resume.manifest
        self.origin = resume.origin
        self._load_tensors(resume, self.policy.engine, vars(manifest))
        self.policy.counters = manifest.policy
        if self.critic and manifest.critic:
            self._load_tensors(resume, self.critic.engine, manifest.critic)
        elif self.critic:
            self.world.say("note: the checkpoint has no critic, so a new one starts")
        self.stream.restore(manifest.pool, functools.partial(episodes.read_groups, resume.folder))
        return manifest.states[self.world.rank if len(manifest.states) > 1 else 0]

    def _load_tensors(self, resume: Resume, model: "TrainEngine", counters: dict[str, Any]) -> None:
        from megarl.training import state  # imports Megatron

        model.optimizer.steps = counters["adam_steps"]
        model.skipped_in_a_row = counters["skipped_in_a_row"]
        try:
            state.load(model, resume.folder / TENSORS)
        except CheckpointException as error:  # format 1 has no checksums to find this
            cause = _root_cause(next(iter(error.failures.values()))[0])
            raise SharedUserError(
                f"cannot load {resume.folder}: {cause:.300}. If it is damaged, set "
                "trainer.resume to an earlier checkpoint."
            ) from None

    def _checksums(self) -> dict[str, str]:
        """Checksum a new checkpoint's files, a share on each rank. Only rank 0 gets the result."""
        world = self.world
        draft = self.manager.draft
        names = world.all_gather(file_names(draft) if world.rank == 0 else [])[0]
        with self._on_all_ranks_or_none():
            share = checksums.share(names, world.rank, world.size)
            own = {name: checksums.of_file(draft / name) for name in share}
        return {name: value for part in world.gather(own) for name, value in part.items()}

    def _save_tensors(self, models: list["TrainEngine"]) -> None:
        from megarl.training import state

        try:
            state.save(models, self.manager.draft / TENSORS)
        except CheckpointException as error:  # torch tells all ranks of a failed write
            self._fail_together(_root_cause(next(iter(error.failures.values()))[0]))
        except (OSError, RuntimeError) as error:
            has_space = shutil.disk_usage(self.manager.folder).free
            if has_space and not isinstance(_first_error(error), OSError):
                raise
            # Rank 0 writes some small files alone, while the others wait in a collective.
            raise self._failure(_root_cause(error)) from None

    @contextmanager
    def _on_all_ranks_or_none(self) -> Iterator[None]:
        """This context manager makes all ranks raise if a stage of a save fails on any of them.

        The block must contain no collective.
        """
        problem = None
        try:
            yield
        except Exception as error:  # the tokenizer's writer does not raise OSError
            problem = _root_cause(error)
        problem = next(filter(None, self.world.all_gather(problem)), None)
        if problem:
            self._fail_together(problem)

    def _fail_together(self, problem: str) -> NoReturn:
        failure = self._failure(problem)
        if self.world.rank == 0:
            self.manager.tidy()
        self.world.barrier()
        raise failure

    def _failure(self, problem: str) -> UserError:
        kept = self.manager.published()
        free = shutil.disk_usage(self.manager.folder.parent).free / 2**30
        left = "There is no other."
        if kept:
            left = f"{kept[-1]} is whole, and the run resumes from it."
        return UserError(
            f"saving a checkpoint failed: {problem}. The disk has {free:.1f} GiB free. {left}"
        )


def _counters(model: "TrainEngine") -> dict[str, int]:
    return {"adam_steps": model.optimizer.steps, "skipped_in_a_row": model.skipped_in_a_row}


def _first_error(error: BaseException) -> BaseException:
    # torch's writer follows a full disk with an error of its own, about a position in a file.
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return error


def _root_cause(error: BaseException) -> str:
    first = _first_error(error)
    return f"{type(first).__name__}: {first}"
