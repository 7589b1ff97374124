"""`megarl bench`."""

from dataclasses import replace

from megarl.bench.workload import shape
from megarl.config import AlgorithmConfig, Config
from megarl.config.checks import TRAINING_ONLY, unused_keys
from megarl.dist.world import World
from megarl.job import prepare

DEFAULT_STEPS = 6


def rollout(
    config: Config,
    world: World,
    backends: dict[str, float | None],
    prompt_tokens: int | None,
    median_length: int | None,
    sigma: float,
) -> None:
    set_by_backend = ("rollout.partial.mode", "rollout.partial.keep_kv")
    unused: tuple[str, ...] = (*TRAINING_ONLY, *set_by_backend, "trainer.output_dir")
    unused += ("data.val_files",) if config.data.train_files else ()
    for note in unused_keys(config, "bench rollout", unused):
        world.say(f"note: {note}")
    files = config.data.train_files or config.data.val_files
    data = replace(config.data, train_files=files, val_files=[])
    job = prepare(replace(config, data=data, algorithm=AlgorithmConfig()), world)

    from megarl.bench.rollout import RolloutBench

    job = shape(job, prompt_tokens, median_length, sigma)
    RolloutBench(job, config.trainer.steps or DEFAULT_STEPS, backends).run()
    job.scorer.close()
