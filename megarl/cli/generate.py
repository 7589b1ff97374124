"""`megarl generate`: samples and scores a data file, with no trainer."""

import gc
import itertools
from dataclasses import replace
from pathlib import Path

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

PROMPTS_PER_REPLICA = 512  # in one round, which bounds memory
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
        per_round = PROMPTS_PER_REPLICA * (world.size // rollout.tensor_parallel)
        prompts = min(per_round, max(len(task.prompts) for task in job.tasks))
        load = EngineLoad(prompts * rollout.n, max(task.longest_sequence for task in job.tasks))
        worker = engines.make_worker(job, engines.start_engine(job, load, from_files=True))
        answered = [_answer_all(job, worker, task, per_round, file) for task in job.tasks]
        if file:
            file.close()
        for task, summaries in zip(job.tasks, answered, strict=True):
            _print_scores(world, task, summaries)
    world.say(f"wrote {sum(map(len, answered))} samples to {output}")


def _answer_all(
    job: Job, worker: RolloutWorker, task: Task, per_round: int, file: SampleFile | None
) -> list[EpisodeSummary]:
    world = job.world
    count = len(task.prompts)
    check = ScoreCheck({task.name: task.reward.key} if task.reward else {})
    summaries = []
    for first in range(0, count, per_round):
        positions = range(first, min(first + per_round, count))
        rollout = worker.sample(task, positions, version=0)
        assert rollout is not None
        records = itertools.chain.from_iterable(world.gather(_records(job, task, rollout)))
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
