"""`megarl generate`: samples and scores a data file, with no trainer."""

import itertools
from dataclasses import replace
from pathlib import Path

from megarl.builder import prepare
from megarl.config import Config
from megarl.config.checks import TRAINING_ONLY, unused_keys
from megarl.distributed.world import World
from megarl.observability.metrics import validation_metrics
from megarl.observability.samples import SampleFile, sample_records
from megarl.types import EpisodeSummary

PROMPTS_PER_REPLICA = 512  # in one round, which bounds memory


def run(config: Config, world: World, output: Path) -> None:
    unused: tuple[str, ...] = (
        *TRAINING_ONLY,
        "rollout.partial.",
        "data.batch_size",
        "trainer.steps",
    )
    unused += ("data.train_files",) if config.data.val_files else ()
    for note in unused_keys(config, "generate", unused):
        world.say(f"note: {note}")
    files = config.data.val_files or config.data.train_files
    replicas = world.size // config.rollout.tensor_parallel
    per_round = PROMPTS_PER_REPLICA * replicas
    data = replace(config.data, train_files=files, val_files=[], shuffle=False)
    job = prepare(replace(config, data=data), world)
    job.config.data.batch_size = min(PROMPTS_PER_REPLICA, len(job.prompts))  # sizes the KV cache
    file = SampleFile(output) if world.rank == 0 else None
    _, worker = job.start_rollout(from_files=True)

    left_out = ("group", "score") + (() if config.has_environment else ("versions", "turns"))
    summaries: list[EpisodeSummary] = []
    for first in range(0, len(job.prompts), per_round):
        positions = range(first, min(first + per_round, len(job.prompts)))
        answers = worker.sample(
            job.prompts, positions, 0, config.rollout.n, config.rollout.temperature
        )
        assert answers is not None
        mine = [
            {k: v for k, v in record.items() if k not in left_out}
            | {"data_source": job.prompts.row(summary.group).data_source}
            for summary, record in sample_records(job, answers)
        ]
        records = itertools.chain.from_iterable(world.gather(mine))
        if file:
            file.append(sorted(records, key=lambda record: (record["row"], record["sample"])))
        summaries += answers.summaries
        world.say(f"answered {positions.stop} of {len(job.prompts)} prompts")

    if file:
        file.close()
    if failures := sum(summary.score.failure is not None for summary in summaries):
        world.say(f"{job.task.scorer.key} failed on {failures} samples, which count as 0")
    for name, value in validation_metrics(summaries, job.prompts).items():
        world.say(f"{name.partition('/')[2]} {value:.4f}")
    world.say(f"wrote {len(summaries)} samples to {output}")
    job.task.close()
