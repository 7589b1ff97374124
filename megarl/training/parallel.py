"""Starts Megatron's process groups for one layout of TP, PP, CP, EP and DP."""

from typing import Any

from megatron.core import parallel_state

from megarl.compat import megatron_cpu
from megarl.config import ActorConfig
from megarl.distributed.mesh import Mesh, MeshCoordinate
from megarl.distributed.world import World
from megarl.training.model import interleaving
from megarl.types import FIRST_STAGE, LAST_STAGE

_current: tuple[Any, Mesh] | None = None  # the world and layout last started, and their mesh


def start_megatron(world: World, config: ActorConfig, seed: int) -> Mesh:
    """Make Megatron's process groups for a parallel layout, and return the trainer's mesh.

    All ranks call this together. Megatron keeps its groups in globals. Models with one layout share
    them, and a new layout replaces them, which leaves the older models unusable.
    """
    global _current
    wanted = (world, config.layout)
    if _current and parallel_state.is_initialized():
        started, mesh = _current
        if started == wanted:
            return mesh

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        config.tensor_parallel,
        config.pipeline_parallel,
        interleaving(config),
        context_parallel_size=config.context_parallel,
        expert_model_parallel_size=config.expert_parallel,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=world.timeout.total_seconds() / 60,
        create_gloo_process_groups=False,  # unused, and each would hold a socket for every peer
    )
    megatron_cpu.adapt(seed)

    stages = []
    if parallel_state.is_pipeline_first_stage():
        stages.append(FIRST_STAGE)
    if parallel_state.is_pipeline_last_stage():
        stages.append(LAST_STAGE)
    is_first_of_stage = parallel_state.get_tensor_and_context_parallel_rank() == 0
    coordinate = MeshCoordinate(
        parallel_state.get_data_parallel_rank(),
        is_collector=LAST_STAGE in stages and is_first_of_stage,
        stages=tuple(stages),
        pipeline_rank=parallel_state.get_pipeline_model_parallel_rank(),
    )
    mesh = Mesh(world, coordinate)
    _current = (wanted, mesh)
    return mesh
