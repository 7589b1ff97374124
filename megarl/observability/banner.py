"""The first lines that a job prints."""

from collections.abc import Iterable

from megarl import __version__
from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.distributed.world import World


def device_line(ranks: int) -> str:
    return f"megarl {__version__}: {ranks} rank{'s' * (ranks > 1)} on {device.describe()[0]}"


def announce(world: World, notes: Iterable[str], remarks: Iterable[str]) -> None:
    """A run's first line names the device. It follows the checks, so a mistake stands alone."""
    world.say("\n".join([device_line(world.size), *(f"note: {note}" for note in notes), *remarks]))


def trainer_layout(actor: ActorConfig, ranks: int, lora_rank: int) -> str:
    layout = f"TP{actor.tensor_parallel} x PP{actor.pipeline_parallel}"
    layout += f" x CP{actor.context_parallel}" * (actor.context_parallel > 1)
    layout += f" x DP{ranks // actor.ranks_per_replica}"
    layout += f", EP{actor.expert_parallel}" * (actor.expert_parallel > 1)
    layout += f", {actor.stages} interleaved stages" * (actor.virtual_pipeline > 1)
    return layout + f", LoRA of rank {lora_rank}" * (lora_rank > 0)
