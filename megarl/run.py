"""`Run` gives a custom training loop its batches, logging and checkpoints; `train` is built in.

Every rank runs the same loop; there is no controller.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from megarl import forking
from megarl.algorithms.grading import GRADER_KEYS
from megarl.batch_sources import Groups, SampledBatches, StoredBatches, planned_steps
from megarl.build import Job, load_job
from megarl.checkpoint.identity import identity_of
from megarl.checkpoint.resume import Resume
from megarl.checkpoint.saving import Checkpointer
from megarl.config import Config
from megarl.config.checks import check_training, ineffective_keys, unused_keys
from megarl.config.loading import validated
from megarl.data.loading import TRAIN, VALIDATION
from megarl.distributed.runtime import failing_together, library_call, shared_world
from megarl.distributed.shutdown import ShutdownRequest
from megarl.engines import preparing_memory
from megarl.exporting import adapter_notes, export_final_model
from megarl.inputs import ScriptObjects
from megarl.models.export import write_description
from megarl.observability.banner import announce, banner
from megarl.observability.folder_lock import locked
from megarl.observability.metrics import Throughput, step_metrics
from megarl.observability.profiling import profiled, unreached_steps
from megarl.observability.run_folder import RunFolder
from megarl.observability.samples import SampleLog
from megarl.observability.step_log import StepLog, check_state
from megarl.policy import Policy
from megarl.recording import start_recording
from megarl.types import Metrics
from megarl.utils import garbage
from megarl.utils.errors import UserError
from megarl.validation import PREFIXES, Validation, check_validation

# Gets each step's number and metrics, on every rank. True ends the run with a save.
Callback = Callable[[int, Metrics], object]
Function = Callable[..., Any]
_READ_BY_ALGORITHMS = ("algorithm.", "critic.", "actor.epochs", "actor.mini_batch_size")
_READ_BY_RUN = (*GRADER_KEYS, "algorithm.name", "algorithm.aggregation", "algorithm.mask_truncated")


@dataclass(frozen=True)
class Result:
    """The outcome of `megarl.train`. A finished run's model is in `output_dir / "hf"`."""

    metrics: Metrics  # of the last step; metrics.jsonl has all
    output_dir: Path
    step: int  # the number of finished steps


def train(
    config: Config,
    train_data: Iterable[Any] | None = None,
    val_data: Iterable[Any] | None = None,
    reward: Function | Sequence[Function | str] | None = None,
    environment: Function | None = None,
    callbacks: Sequence[Callback] = (),
    agent: Function | None = None,
) -> Result:
    """Train with the algorithm that the config names, as the command `megarl train` does.

    Call it on every rank of torchrun, or alone in plain Python. `Run` describes the arguments.
    """
    with Run(config, train_data, val_data, reward, environment, callbacks, agent) as run:
        for groups in run.batches():
            run.log(run.algorithm.step(groups.rollout, run.step + 1))
    return Result(run.metrics, run.output_dir, run.step)


class Run:
    """A training run in `trainer.output_dir`, which goes on from its newest checkpoint.

    It samples and scores batches for a loop, and between them logs, validates and saves. Every rank
    opens it with the same arguments.

    Example:
        with megarl.Run(config, train_data=rows, reward=my_reward) as run:
            for groups in run.batches():
                best = [max(group.episodes, key=lambda e: e.reward) for group in groups]
                sequences = [s for episode in best for s in episode.sequences]
                run.log(run.policy.forward_backward(sequences, lambda logprobs, _: -logprobs))
                run.log(run.policy.optim_step())

    Args:
        config: from `load_config`. Each further argument replaces the key that it stands for.
        train_data, val_data: rows as dicts, in a list or a `datasets.Dataset`.
        reward, environment, agent: as for `reward.function`, `rollout.environment` and
            `rollout.agent`. They run in worker processes, on copies of the variables that they use.
            `reward` may be a list.
        callbacks: each is called with a step's number and metrics, on every rank. One that
            returns True ends the run with a checkpoint and the exported model.

    Attributes:
        policy: the model that is trained.
        algorithm: the one that `algorithm.name` names, whose `step` a loop may call.
        step: the number of finished steps, which is the policy version on new tokens.
        steps: the number of steps in the whole run.
        state: JSON values of the loop's own, which checkpoints keep.
        metrics: those of the latest finished step.
    """

    def __init__(
        self,
        config: Config,
        train_data: Iterable[Any] | None = None,
        val_data: Iterable[Any] | None = None,
        reward: Function | Sequence[Function | str] | None = None,
        environment: Function | None = None,
        callbacks: Sequence[Callback] = (),
        agent: Function | None = None,
    ) -> None:
        called_at = time.time()
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise UserError("callbacks must be a list of functions f(step, metrics)")
        self._callbacks = callbacks
        self.step = 0
        self.state: dict[str, Any] = {}
        self.metrics: Metrics = {}
        self._log = StepLog()
        self._is_saved = True
        self._is_save_due = False
        self._is_finished = False
        self._exported: Path | None = None
        with contextlib.ExitStack() as stack:
            stack.enter_context(library_call())
            config = validated(config)
            objects = ScriptObjects.enter_into(
                config,
                {TRAIN: train_data, VALIDATION: val_data},
                {
                    "reward.function": reward,
                    "rollout.environment": environment,
                    "rollout.agent": agent,
                },
            )
            self.world = shared_world(config.trainer.timeout_s)
            check_training(config, self.world.size)
            self._open(config, objects, self.world.launched_at or called_at, stack)
            self._stack = stack.pop_all()
        self._notes_for_own_loop = unused_keys(
            config, "this loop", _READ_BY_ALGORITHMS, but=_READ_BY_RUN
        )
        self._batches = self._steps()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._batches.close()
        self._stack.__exit__(*error)

    def close(self) -> None:
        """Free the models and the worker processes, and unlock the folder. Nothing is saved."""
        self.__exit__(None, None, None)

    def batches(self) -> Iterator[Groups]:
        """Yield this rank's scored groups of each step, perhaps none, until the run ends.

        A step is finished when the loop asks for the next batch. Then it is logged, validated and
        saved where that is due. After the last step the model is exported.
        """
        # A loop that is left early and entered again goes on with the same steps.
        return (groups for groups in self._batches)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add numbers to the present step's metrics. A name that comes twice gets their mean."""
        if self._is_finished:
            raise UserError("run.log belongs inside the loop over run.batches(), which has ended")
        self._log.add(metrics)

    def _open(
        self, config: Config, objects: ScriptObjects, started_at: float, stack: contextlib.ExitStack
    ) -> None:
        """Load the run's data, models and algorithm, and restore any checkpoint into them."""
        world = self.world
        folder = self._folder = RunFolder(world, config)
        self.output_dir = folder.path
        limit = config.trainer.time_limit_s
        self._stop = ShutdownRequest(world, folder.path, limit and started_at + limit)
        stack.enter_context(self._stop)
        with failing_together(world):
            if world.rank == 0:
                forking.protect_original(config.trainer, folder)
                stack.enter_context(locked(folder.path))
            folder.refuse_foreign_entries()
        resume = forking.find_start(world, config.trainer, folder)

        job = self._job = self._load_job(config, objects, resume, stack)
        check_validation(job)
        identity = identity_of(job)
        self.steps = planned_steps(job)
        if resume:
            resume = forking.fitted(resume, job, identity)
            self.steps = planned_steps(job, resume.manifest.step, resume.manifest.pool.trained)
        with failing_together(world):
            folder.refuse_inputs_inside(job.model_folders)
        notes = ineffective_keys(config) + adapter_notes(job.actor_spec)
        done_steps = resume.manifest.step if resume else 0
        notes += unreached_steps(config.trainer.profile_steps, done_steps, self.steps)
        announce(world, notes, job.remarks)
        with failing_together(world):
            if resume and world.rank == 0:
                forking.check_start(resume, identity, world)
            logged = folder.open(resume, self.steps)
        stack.enter_context(folder)
        job.begin_run(self.steps, folder.worker_logs)
        world.say(banner(job, self.steps, world.size))

        with preparing_memory(job):
            self.policy = stack.enter_context(Policy.of_job(job))
            self.policy.schedule = lambda: (self.step + 1, self.steps)
            # The engine starts before the algorithm's further models, while the device has room.
            self._source: SampledBatches | StoredBatches = StoredBatches(job, self.policy)
            if job.needs.engine:
                self._source = SampledBatches(job, self.policy, self.steps, self._wants_halt)
        stack.callback(self._source.close)
        self._record = start_recording(job, self.policy, folder, identity, resume)
        stack.enter_context(self._record)
        self.algorithm = job.algorithm(config, self.policy, job.tasks, self.steps)
        self._validation = Validation(job, self.algorithm, self._source, folder, resume)
        self._throughput = Throughput(world, job.dtype)
        replicas = world.size // config.rollout.tensor_parallel
        self._samples = SampleLog(
            folder, job.tasks, self.steps, config.trainer.dump_samples, replicas
        )
        self._checkpoints = Checkpointer(
            world,
            folder.checkpoints,
            identity,
            self.policy,
            self.algorithm.critic,
            self._source,
            describe_model=lambda target: write_description(target, job.spec, job.stop_ids),
            keep=config.trainer.keep_checkpoints,
        )
        if resume:
            self.state = self._checkpoints.restore(resume)
            self.step = resume.manifest.step
            self.metrics = resume.manifest.metrics | world.all_gather(logged)[0]
            if resume.is_original and config.trainer.save_every:  # the original may be deleted
                self._checkpoints.save(self.step, self.metrics, self.state)
                self.policy.timed.take()
        self._stop.listen_for(signal.SIGTERM)  # until here there was nothing to save

    def _load_job(
        self,
        config: Config,
        objects: ScriptObjects,
        resume: Resume | None,
        stack: contextlib.ExitStack,
    ) -> Job:
        manifest = resume.manifest if resume else None
        return stack.enter_context(load_job(config, self.world, objects, manifest))

    def _steps(self) -> Generator[Groups, None, None]:
        """Go through the run: collect a batch, let the loop train on it, and end the step."""
        timed = self.policy.timed
        self._begin()
        wants_end = False  # a callback has asked for it
        task_names = [task.name for task in self._job.tasks] if self._job.config.tasks else []
        with garbage.collector() as collect_garbage:
            while self.step < self.steps and not self._reason_to_stop():
                self._is_saved = False
                self._record.begin_step(self.step + 1, self._source.scored_so_far)
                with self._profiled(self.step + 1), timed("step"):
                    rollout = self._source.next_batch(version=self.step)
                    if rollout is None:  # a stop in mid-rollout; the checkpoint keeps its tokens
                        break
                    self._record.begin_step(self.step + 1, rollout.outlines)
                    groups = Groups(rollout, self.algorithm)
                    yield groups
                if not groups.has_given_rollout:
                    self._name_unread_keys()
                self.step += 1
                self.metrics = step_metrics(rollout, task_names) | self._log.take()
                self._samples.add(self.step, rollout)
                self._record.add_step(self.step, rollout)
                self._end_step()
                collect_garbage()
                wants_end |= self._callbacks_say_stop()
                if wants_end and not self.policy.has_gradients:
                    self._save()
                    self._export()
                    break
        self._finish()

    def _profiled(self, step: int) -> contextlib.AbstractContextManager[None]:
        wanted = self._job.config.trainer.profile_steps
        return profiled(self.world, step, wanted, self._folder.profiles)

    def _begin(self) -> None:
        """Validate before training if that is due, and log the step that the run starts from."""
        is_validated = self._validation.is_in(self.metrics)
        if not is_validated:
            self.metrics = {k: v for k, v in self.metrics.items() if not k.startswith(PREFIXES)}
        if is_validated or not self._validation.is_due(self.step, self.steps):
            self._validation.prove_best_metric(self.step)
        self._end_step(is_validated)

    def _name_unread_keys(self) -> None:
        """Warn once of config keys without effect, as a custom loop does not call the algorithm."""
        for note in self._notes_for_own_loop:
            self.world.say(f"note: {note}")
        self._notes_for_own_loop = []

    def _end_step(self, is_validated: bool = False) -> None:
        """End a training step: save a checkpoint first, and then validate and log, each if due."""
        timed = self.policy.timed
        timings = timed.take()
        self.metrics |= timings | self._throughput.metrics(self.metrics, timings)
        with failing_together(self.world):
            check_state(self.state)
        marks = self._record.mark(self.step, self.metrics)  # before a save deletes checkpoints
        save_every = self._job.config.trainer.save_every
        is_last = self.step >= self.steps
        self._is_save_due |= bool(save_every) and (is_last or self.step % save_every == 0)
        # A checkpoint holds no gradients, so it waits while a loop adds them up over batches.
        if self._is_save_due and (is_last or not self.policy.has_gradients):
            self._save()
        self.metrics |= timed.take()
        if is_last:
            self._export()
        if self._validation.is_due(self.step, self.steps) and not is_validated:
            self.metrics |= self._validation.run(self.step)
        for name, seconds in timed.take().items():
            self.metrics[name] = self.metrics.get(name, 0.0) + seconds
        self._folder.log(self.step, self.metrics, marks)

    def _save(self) -> None:
        if not self._is_saved:
            with self.policy.timed("save_checkpoint"):
                self._record.wait()
                held = self._record.held_checkpoints()
                self._checkpoints.save(self.step, self.metrics, self.state, held)
        self._is_saved = True
        self._is_save_due = False

    def _export(self) -> None:
        if not self._exported:
            with self.policy.timed("export"):
                self._exported = export_final_model(self.policy, self._folder, self.step)
            self.policy.timed.take()

    def _wants_halt(self) -> bool:
        return self._stop.noticed() and not self.policy.has_gradients

    def _reason_to_stop(self) -> str | None:
        return None if self.policy.has_gradients else self._stop.agreed()

    def _callbacks_say_stop(self) -> bool:
        answers = [callback(self.step, dict(self.metrics)) for callback in self._callbacks]
        return bool(answers) and any(self.world.all_gather(any(map(_is_true, answers))))

    def _finish(self) -> None:
        """End the run: print the exported model's path, or save a checkpoint if stopped early."""
        self._is_finished = True
        self._record.finish()
        self.policy.journal = None
        if self._exported:
            self.world.say(f"wrote the trained model to {self._exported}")
        reason = self._stop.agreed()
        if not reason:
            return
        self._save()
        self._stop.remove_stop_file()
        # Under another `resume`, the same command would set this run's checkpoints aside.
        advice = "The same command goes on."
        if self._job.config.trainer.resume != "auto" and self._folder.checkpoints.published():
            advice = "To go on, run it with trainer.resume=auto."
        self.world.say(f"stopped after step {self.step} and saved: {reason}. {advice}")


def _is_true(answer: object) -> bool:
    """Tell whether a callback returned a boolean True (Python, NumPy or torch), not just truthy."""
    return getattr(answer, "ndim", 0) == 0 and getattr(answer, "item", lambda: answer)() is True
