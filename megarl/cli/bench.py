"""`megarl bench` times rollout under each back end, or whole training steps."""

import contextlib
import shutil
import tempfile
from dataclasses import replace

from megarl.build import Job, load_job
from megarl.checkpoint.resume import Resume
from megarl.config import AlgorithmConfig, Config, TrainerConfig
from megarl.config.checks import RUN_CONTROL_KEYS, TRAINING_ONLY, unused_keys
from megarl.diagnostics.bench_train import TrainBench
from megarl.diagnostics.workload import Workload
from megarl.distributed import device
from megarl.distributed.runtime import sharing
from megarl.distributed.world import World
from megarl.inputs import ScriptObjects
from megarl.observability.banner import announce
from megarl.run import Run

DEFAULT_STEPS = 6


def rollout(
    config: Config, world: World, workload: Workload, backends: dict[str, float | str | None]
) -> None:
    """Sample the same prompts through each rollout back end, and print their speeds."""
    set_by_backend = ("rollout.partial.mode", "rollout.partial.keep_kv")
    unused: tuple[str, ...] = (*TRAINING_ONLY, *set_by_backend, "trainer.output_dir")
    if config.data.train_files:
        unused += ("data.val_files",)
    notes = unused_keys(config, "bench rollout", unused)
    files = config.data.train_files or config.data.val_files
    data = replace(config.data, train_files=files, val_files=[])
    with load_job(replace(config, data=data, algorithm=AlgorithmConfig()), world) as job:
        announce(world, notes, job.remarks)
        job.tasks = [workload.shape(task) for task in job.tasks]
        from megarl.diagnostics.bench_rollout import RolloutBench

        RolloutBench(job, config.trainer.steps or DEFAULT_STEPS, backends).run()


def train(config: Config, world: World, workload: Workload) -> None:
    """Time real training steps, without validation or saving, in a folder that is then removed."""
    unused = (*RUN_CONTROL_KEYS, "data.val_files", "trainer.output_dir")
    notes = [f"note: {note}" for note in unused_keys(config, "bench train", unused)]
    scratch = world.all_gather(tempfile.mkdtemp(prefix="megarl") if world.rank == 0 else "")[0]
    trainer = TrainerConfig(
        steps=config.trainer.steps or DEFAULT_STEPS,
        seed=config.trainer.seed,
        output_dir=scratch,
        save_every=0,
        timeout_s=config.trainer.timeout_s,
    )
    config = replace(config, data=replace(config.data, val_files=[]), trainer=trainer)
    bench = TrainBench(world, device.dtype(config.model.dtype))
    with sharing(world), _BenchRun(config, workload, bench, notes) as run:
        for groups in run.batches():
            run.log(run.algorithm.step(groups.rollout, run.step + 1))
    if len(bench.steps) > 1:
        world.say(bench.table())
    if world.rank == 0:
        shutil.rmtree(scratch)


class _BenchRun(Run):
    """A run whose prompts and answers have the benchmark's lengths, and that exports nothing."""

    def __init__(
        self, config: Config, workload: Workload, bench: TrainBench, notes: list[str]
    ) -> None:
        self._notes = notes
        self._workload = workload
        super().__init__(config, callbacks=[bench.record])

    def _load_job(
        self,
        config: Config,
        objects: ScriptObjects,
        resume: Resume | None,
        stack: contextlib.ExitStack,
    ) -> Job:
        job = super()._load_job(config, objects, resume, stack)
        job.tasks = [self._workload.shape(task) for task in job.tasks]
        job.validation_tasks = []
        job.remarks += self._notes
        return job

    def _export(self) -> None:
        pass
