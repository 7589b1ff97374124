"""Validates the policy on every task's validation rows, and keeps the best model."""

import functools
import zlib

from megarl.algorithms import Algorithm
from megarl.batch_sources import SampledBatches, StoredBatches
from megarl.build import Job
from megarl.checkpoint.resume import Resume
from megarl.exporting import save_with_adapter
from megarl.observability.best import BestModel
from megarl.observability.run_folder import RunFolder
from megarl.tasks.task import Task
from megarl.types import Metrics
from megarl.utils.errors import SharedUserError

PREFIXES = ("val-core/", "val-aux/")


def check_validation(job: Job) -> None:
    """Refuse validation metric names that collide, and an unknown `trainer.keep_best` metric."""
    owners: dict[str, str] = {}
    for task in job.validation_tasks:
        for source in _sources(job, task):
            if owners.setdefault(source, task.name) != task.name:
                raise SharedUserError(
                    f"the validation rows of the tasks {owners[source]} and {task.name} both have "
                    f"the data_source {source}, so their metrics would have one name. Change or "
                    "remove that column."
                )
    metric = job.config.trainer.keep_best
    if not metric or metric in _core_metrics(job):
        return
    if not any(metric.startswith(f"val-aux/{source}/") for source in owners):
        raise SharedUserError(
            f"trainer.keep_best: there is no {metric}. There are: {', '.join(_core_metrics(job))}, "
            "and under val-aux/SOURCE/ the reward's further numbers"
        )


def _sources(job: Job, task: Task) -> list[str]:
    (inputs,) = (each for each in job.inputs if each.name == task.name)
    assert inputs.validation is not None
    return sorted(inputs.validation.rows.sources)


def _core_metrics(job: Job) -> list[str]:
    """List the names under val-core/ that a validation of this job gives."""
    names = []
    for task in job.validation_tasks:
        measures = job.algorithm.validation_losses
        if task.is_scored:
            measures = (f"reward/mean@{task.sampling.n}", f"reward/pass@{task.sampling.n}")
        names += [
            f"val-core/{source}/{name}" for source in _sources(job, task) for name in measures
        ]
    return names


class Validation:
    """Runs a job's validation when it is due. All ranks call each method together."""

    def __init__(
        self,
        job: Job,
        algorithm: Algorithm,
        source: SampledBatches | StoredBatches,
        folder: RunFolder,
        resume: Resume | None,
    ) -> None:
        self._job = job
        self._algorithm = algorithm
        self._source = source
        self._first_step = resume.origin.step if resume and resume.origin else 0
        self._best = None
        metric = job.config.trainer.keep_best
        self._is_best_metric_in_doubt = bool(metric) and metric not in _core_metrics(job)
        if metric:
            files = job.config.data.val_files
            has_same_files = bool(resume and resume.manifest.config["data.val_files"] == files)
            save = functools.partial(save_with_adapter, algorithm.policy)
            self._best = BestModel(folder, metric, _fingerprint(job), save, has_same_files)

    def is_due(self, step: int, steps: int) -> bool:
        """Tell whether the policy is validated after this step, or at the run's start."""
        trainer = self._job.config.trainer
        if step == self._first_step:
            return trainer.eval_at_start
        return step >= steps or bool(trainer.eval_every and step % trainer.eval_every == 0)

    def is_in(self, metrics: Metrics) -> bool:
        """Tell whether a resumed step's logged metrics include usable validation results."""
        if self._best and self._best.has_restarted:
            return False
        return any(name.startswith(PREFIXES) for name in metrics)

    def run(self, step: int) -> Metrics:
        """Validate on every task. The metrics are empty if the run is asked to stop meanwhile."""
        metrics = self._measure(step)
        if metrics and self._best:
            self._best.consider(step, metrics)
        return metrics

    def prove_best_metric(self, step: int) -> None:
        """Validate once without logging, if needed to check the metric of `trainer.keep_best`."""
        if self._is_best_metric_in_doubt:
            self._measure(step)

    def _measure(self, step: int) -> Metrics:
        metrics: Metrics = {}
        for task in self._job.validation_tasks:
            own = self._source.validate(self._algorithm, task, step)
            if own is None:
                return {}
            metrics |= own
        metric = self._job.config.trainer.keep_best
        # A validation in which no score was final has no means, and so proves nothing.
        if self._is_best_metric_in_doubt and set(_core_metrics(self._job)) <= metrics.keys():
            if metric not in metrics:
                raise SharedUserError(
                    f"trainer.keep_best: there is no {metric}. There are: {', '.join(metrics)}"
                )
            self._is_best_metric_in_doubt = False
        return metrics


def _fingerprint(job: Job) -> str:
    """Checksum the validation rows and their rewards, so that only like values are compared."""
    parts = [
        (task.name, task.prompts.fingerprint, sorted(task.prompts.column_fingerprints.items()))
        for task in job.validation_tasks
    ]
    settings = [task.config.reward for task in job.inputs if task.validation]
    rewards = [reward.val_function or reward.model or reward.function for reward in settings]
    judges = [task.reward.judge for task in job.validation_tasks if task.reward]
    rewards += [judge.model.name for judge in judges if judge]
    return f"{zlib.crc32(repr((parts, rewards)).encode()):08x}"
