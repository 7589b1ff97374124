"""`megarl train`."""

from pathlib import Path

from megarl.builder import Job, prepare
from megarl.checkpoint.resume import find_resume
from megarl.config import Config
from megarl.config.checks import idle_keys
from megarl.distributed.stop_signal import StopSignal
from megarl.distributed.world import World
from megarl.observability.run_folder import RunFolder


def run(config: Config, world: World) -> None:
    output_dir = Path(config.trainer.output_dir).expanduser()
    stop = StopSignal(world, output_dir, config.trainer.time_limit_s)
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
    actor, engine_tp = config.actor, config.rollout.tensor_parallel
    layout = f"TP{actor.tensor_parallel} x PP{actor.pipeline_parallel}"
    layout += f" x CP{actor.context_parallel}" * (actor.context_parallel > 1)
    layout += f" x DP{ranks // actor.ranks_per_replica}"
    layout += f", EP{actor.expert_parallel}" * (actor.expert_parallel > 1)
    layout += f", {actor.stages} interleaved stages" * (actor.virtual_pipeline > 1)
    layout += f", LoRA of rank {config.model.lora.rank}" * (config.model.lora.rank > 0)
    return (
        f"{config.algorithm.name} on {config.model.path} ({str(job.dtype).split('.')[-1]}): "
        f"{job.steps} steps of {config.data.batch_size} prompts x {config.rollout.n} samples\n"
        f"trainer {layout}, "
        f"engine TP{engine_tp} x DP{ranks // engine_tp}, output in {config.trainer.output_dir}"
    )
