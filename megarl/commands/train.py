"""`megarl train`."""

from pathlib import Path

from megarl.checkpoint.resume import find_resume
from megarl.config import Config
from megarl.config.checks import idle_keys
from megarl.dist.world import World
from megarl.job import Job, prepare
from megarl.output.folder import RunFolder
from megarl.stopping import StopRequests


def run(config: Config, world: World) -> None:
    output_dir = Path(config.trainer.output_dir).expanduser()
    stop = StopRequests(world, output_dir, config.trainer.time_limit_s)
    for note in idle_keys(config):
        world.say(f"note: {note}")
    job = prepare(config, world)
    resume = find_resume(job)
    folder = RunFolder(job, resume)
    world.say(banner(job))

    from megarl.trainer import Trainer

    trainer = Trainer(job, folder, stop, resume)
    trainer.fit()
    trainer.close_run()
    folder.close()
    job.task.close()


def banner(job: Job, ranks: int | None = None) -> str:
    config, ranks = job.config, ranks or job.world.size
    tp, pp = config.actor.tensor_parallel, config.actor.pipeline_parallel
    engine_tp = config.rollout.tensor_parallel
    return (
        f"{config.algorithm.name} on {config.model.path} ({str(job.dtype).split('.')[-1]}): "
        f"{job.steps} steps of {config.data.batch_size} prompts x {config.rollout.n} samples\n"
        f"trainer TP{tp} x PP{pp} x DP{ranks // (tp * pp)}, "
        f"engine TP{engine_tp} x DP{ranks // engine_tp}, output in {config.trainer.output_dir}"
    )
