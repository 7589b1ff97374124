"""Prints a job's start-up summary: its device, algorithm, model and parallel layouts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from megarl import __version__
from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.distributed.world import World

if TYPE_CHECKING:
    from megarl.build import Job


def device_line(ranks: int) -> str:
    noun = "ranks" if ranks > 1 else "rank"
    return f"megarl {__version__}: {ranks} {noun} on {device.describe()[0]}"


def announce(world: World, notes: Iterable[str], remarks: Iterable[str]) -> None:
    """Print the job's device and any notes, once the start-up checks have passed."""
    world.say("\n".join([device_line(world.size), *(f"note: {note}" for note in notes), *remarks]))


def trainer_layout(actor: ActorConfig, ranks: int, lora_rank: int) -> str:
    """Describe how the trainer spreads over the ranks, as in "TP2 x PP1 x DP4"."""
    layout = f"TP{actor.tensor_parallel} x PP{actor.pipeline_parallel}"
    if actor.context_parallel > 1:
        layout += f" x CP{actor.context_parallel}"
    layout += f" x DP{ranks // actor.ranks_per_replica}"
    if actor.expert_parallel > 1:
        layout += f", EP{actor.expert_parallel}"
    if actor.virtual_pipeline > 1:
        layout += f", {actor.stages} interleaved stages"
    if lora_rank:
        layout += f", LoRA of rank {lora_rank}"
    return layout


def banner(job: "Job", steps: int, ranks: int) -> str:
    """Describe a run in a few lines: its algorithm, model, batches, tasks and layouts."""
    config = job.config
    dtype = str(job.dtype).removeprefix("torch.")
    batch = "conversations"
    places = [f"trainer {trainer_layout(config.actor, ranks, config.model.lora.rank)}"]
    if job.spec.implementation == "transformers":
        places[0] += " on transformers' layers"
    if job.needs.engine:
        batch = f"prompts x {config.rollout.n} samples"
        engine_tp = config.rollout.tensor_parallel
        places.append(f"engine TP{engine_tp} x DP{ranks // engine_tp}")
    lines = [
        f"{config.algorithm.name} on {config.model.path} ({dtype}): "
        f"{steps} steps of {config.data.batch_size} {batch}",
        ", ".join([*places, f"output in {config.trainer.output_dir}"]),
    ]
    if config.tasks:
        shares = (
            f"{task.name} {weight / sum(job.weights):.0%} ({task.prompts.epoch_size} rows)"
            for task, weight in zip(job.tasks, job.weights, strict=True)
        )
        lines.append(f"tasks: {', '.join(shares)}")
    return "\n".join(lines)
