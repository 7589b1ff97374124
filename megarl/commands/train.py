"""`megarl train`."""

from megarl.config import Config
from megarl.config.checks import idle_keys
from megarl.dist.world import World
from megarl.job import Job, prepare
from megarl.output.folder import RunFolder


def run(config: Config, world: World) -> None:
    for note in idle_keys(config):
        world.say(f"note: {note}")
    run_job(prepare(config, world))


def run_job(job: Job) -> None:
    folder = RunFolder(job)
    job.world.say(_banner(job))

    from megarl.trainer import Trainer

    Trainer(job, folder).fit()
    folder.close()
    job.scorer.close()


def _banner(job: Job) -> str:
    config, ranks = job.config, job.world.size
    tp, pp = config.actor.tensor_parallel, config.actor.pipeline_parallel
    engine_tp = config.rollout.tensor_parallel
    return (
        f"{config.algorithm.name} on {config.model.path} ({str(job.dtype).split('.')[-1]}): "
        f"{job.steps} steps of {config.data.batch_size} prompts x {config.rollout.n} samples\n"
        f"trainer TP{tp} x PP{pp} x DP{ranks // (tp * pp)}, "
        f"engine TP{engine_tp} x DP{ranks // engine_tp}, output in {config.trainer.output_dir}"
    )
