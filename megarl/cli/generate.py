"""`megarl generate`: samples and scores a data file, with no trainer."""

import gc
import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from megarl import engines
from megarl.build import Job, load_job
from megarl.config import AlgorithmConfig, Config, PartialConfig
from megarl.config.checks import TRAINING_ONLY, unused_keys
from megarl.distributed.world import World
from megarl.engines import EngineLoad
from megarl.observability.banner import announce
from megarl.observability.metrics import validation_metrics
from megarl.observability.run_folder import Record
from megarl.observability.samples import SampleFile, sample_records
from megarl.observability.scores import ScoreCheck, count_failures
from megarl.rollout.worker import RolloutWorker
from megarl.tasks.task import Task
from megarl.types import EpisodeSummary, Rollout

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine

# These bound one round, and so the memory.
PROMPTS_PER_REPLICA = 512
_SAMPLES_PER_REPLICA = 8192
_UNUSED = (*TRAINING_ONLY, "rollout.partial.", "data.batch_size", "data.shuffle", "trainer.steps")


def run(config: Config, world: World, output: Path) -> None:
    """Answer each row once with `rollout.n` samples, write them to `output`, and print scores."""
    unused: tuple[str, ...] = (*_UNUSED, "data.train_weights")
    if config.data.val_files:
        unused += ("data.train_files",)
    notes = unused_keys(config, "generate", unused)
    rollout = replace(config.rollout, partial=PartialConfig())
    config = replace(config, rollout=rollout, algorithm=AlgorithmConfig())
    with load_job(config, world, rows="each once") as job:
        announce(world, notes, job.remarks)
        file = SampleFile(output) if world.rank == 0 else None
        worker = engines.make_worker(job, start_engine(job))
        answered = [answer_all(job, worker, task, file) for task in job.tasks]
        if file:
            file.close()
        for task, summaries in zip(job.tasks, answered, strict=True):
            _print_scores(world, task, summaries)
    world.say(f"wrote {sum(map(len, answered))} samples to {output}")


def start_engine(job: Job) -> "VllmEngine":
    """Start vLLM on the model's files, with room for a round of any task's prompts."""
    per_round = _prompts_per_round(job)
    requests = max(min(per_round, len(task.prompts)) * task.sampling.n for task in job.tasks)
    load = EngineLoad(requests, max(task.longest_sequence for task in job.tasks))
    return engines.start_engine(job, load, from_files=True)


def _prompts_per_round(job: Job) -> int:
    n = max(task.sampling.n for task in job.tasks)
    per_replica = min(PROMPTS_PER_REPLICA, math.ceil(_SAMPLES_PER_REPLICA / n))
    return per_replica * (job.world.size // job.config.rollout.tensor_parallel)


def answer_all(
    job: Job, worker: RolloutWorker, task: Task, file: SampleFile | None = None
) -> list[EpisodeSummary]:
    """Sample and score each of a task's rows once. Rank 0's `file`, if any, gets the samples."""
    world = job.world
    per_round = _prompts_per_round(job)
    count = len(task.prompts)
    check = ScoreCheck({task.name: task.reward.key} if task.reward else {})
    is_written = any(world.all_gather(file is not None))
    summaries = []
    for first in range(0, count, per_round):
        positions = range(first, min(first + per_round, count))
        rollout = worker.sample(task, positions, version=0)
        assert rollout is not None
        own = _records(job, task, rollout) if is_written else []
        records = itertools.chain.from_iterable(world.gather(own))
        if file:
            file.append(sorted(records, key=lambda record: (record["row"], record["sample"])))
        summaries += rollout.summaries
        check.add(rollout.summaries, is_last=positions.stop == count)
        of_task = f" of {task.name}" if job.config.tasks else ""
        world.say(f"answered {positions.stop} of {count} prompts{of_task}")
        gc.collect()  # quick, since vLLM has frozen the heap; see utils/garbage.py
    return summaries


def _records(job: Job, task: Task, rollout: Rollout) -> list[Record]:
    """Return this rank's samples as output records, with the same columns for every task."""
    left_out = {"group", "score"}
    if not job.config.tasks:
        left_out.add("task")
    if not any(each.environment.has_turns for each in job.tasks):
        left_out |= {"versions", "turns"}
    if not any(each.environment.may_fork for each in job.tasks):
        left_out.add("sequence")
    records = []
    for record in sample_records(rollout, [task]):
        record["reward"] = record["score"]
        record["data_source"] = task.prompts.row(record["group"]).data_source
        records.append({name: value for name, value in record.items() if name not in left_out})
    return records


def _print_scores(world: World, task: Task, summaries: list[EpisodeSummary]) -> None:
    failures = count_failures(summaries)
    if failures:
        world.say(f"{failures} samples failed and have no score. The means count them as misses")
    metrics = validation_metrics(summaries, lambda s: task.prompts.row(s.group).data_source)
    for name, value in metrics.items():
        if "@" in name:
            world.say(f"{name.partition('/')[2]} {value:.4f}")
