"""The first lines that a job prints."""

from megarl import __version__
from megarl.config import ActorConfig
from megarl.distributed import device


def device_line(ranks: int) -> str:
    return f"megarl {__version__}: {ranks} rank{'s' * (ranks > 1)} on {device.describe()[0]}"


def trainer_layout(actor: ActorConfig, ranks: int, lora_rank: int) -> str:
    layout = f"TP{actor.tensor_parallel} x PP{actor.pipeline_parallel}"
    layout += f" x CP{actor.context_parallel}" * (actor.context_parallel > 1)
    layout += f" x DP{ranks // actor.ranks_per_replica}"
    layout += f", EP{actor.expert_parallel}" * (actor.expert_parallel > 1)
    layout += f", {actor.stages} interleaved stages" * (actor.virtual_pipeline > 1)
    return layout + f", LoRA of rank {lora_rank}" * (lora_rank > 0)
