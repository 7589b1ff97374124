"""Checks that the parallel sizes of the trainer and of the engine fit the number of ranks."""

import math

from megarl.config.loading import print_note
from megarl.config.schema import ActorConfig, RolloutConfig
from megarl.utils.errors import UserError


def drop_tensor_parallel(rollout: RolloutConfig, misfit: str) -> None:
    """Set `rollout.tensor_parallel` to 1, and print why the requested size did not fit."""
    print_note(
        f"rollout.tensor_parallel is 1, since {rollout.tensor_parallel} does not fit {misfit}"
    )
    rollout.tensor_parallel = 1


def check_layout(actor: ActorConfig, rollout: RolloutConfig, world_size: int) -> None:
    """Refuse parallel sizes that do not divide the number of ranks."""
    if world_size % rollout.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel={rollout.tensor_parallel} does not divide the number of "
            f"ranks, {world_size}. Change it or torchrun's --nproc_per_node."
        )
    for kinds in (("tensor", "context", "pipeline"), ("expert", "pipeline")):
        sizes = {f"actor.{kind}_parallel": getattr(actor, f"{kind}_parallel") for kind in kinds}
        if world_size % math.prod(sizes.values()):
            product = " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)
            raise UserError(
                f"{product} does not divide the number of ranks, {world_size}. "
                "Change that or torchrun's --nproc_per_node."
            )
    if actor.virtual_pipeline > 1 and actor.pipeline_parallel == 1:
        raise UserError("actor.virtual_pipeline needs an actor.pipeline_parallel above 1")
