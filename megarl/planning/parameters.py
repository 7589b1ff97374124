"""Counts the parameters that one rank of the trainer holds at a parallel layout."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from megarl.models.sharding import shard_shape
from megarl.models.spec import ModelSpec
from megarl.planning.shape import JobShape

_FIRST_STAGE = "first"
_LAST_STAGE = "last"


class Parameters(NamedTuple):
    """Holds numbers of parameters on one rank.

    Attributes:
        held: all of them.
        trained: those that get a gradient.
        optimized: those whose optimizer state this rank keeps, of all that share them (ZeRO-1).
        trained_experts: those of `trained` that belong to routed experts.
    """

    held: float
    trained: float
    optimized: float
    trained_experts: float


def on_rank(job: JobShape, spec: ModelSpec, pp_rank: int) -> Parameters:
    """Count a model's parameters on each rank of one pipeline stage."""
    actor = job.config.actor
    places: list[int | str] = [*job.layers_of(spec, pp_rank)]
    is_first = pp_rank == 0
    is_last = pp_rank == actor.pipeline_parallel - 1
    if is_first:
        places.append(_FIRST_STAGE)
    if is_last:
        places.append(_LAST_STAGE)
    table = _table(spec, actor.tensor_parallel)

    def count(is_expert: bool, is_trained: bool) -> float:
        total = sum(table[place, is_expert, is_trained] for place in places)
        return total / actor.expert_parallel if is_expert else total

    dense = count(is_expert=False, is_trained=True)
    experts = count(is_expert=True, is_trained=True)
    frozen = count(is_expert=False, is_trained=False) + count(is_expert=True, is_trained=False)
    if spec.tied and is_last and not is_first:  # it has a copy of the embedding
        copy = spec.vocab * spec.hidden / actor.tensor_parallel
        if spec.lora_rank:
            frozen += copy
        else:
            dense += copy
    stage_ranks = job.ranks / actor.pipeline_parallel
    optimized = (dense * actor.tensor_parallel + experts * actor.expert_parallel) / stage_ranks
    return Parameters(dense + experts + frozen, dense + experts, optimized, experts)


@functools.lru_cache(maxsize=64)
def _table(spec: ModelSpec, tensor_parallel: int) -> Counter[tuple[int | str, bool, bool]]:
    """Count a TP rank's parameters by layer or stage, by whether an expert's, and if trained."""
    table = Counter[tuple[int | str, bool, bool]]()
    for weight in spec.weights():
        place: int | str
        if weight.layer is not None:
            place = weight.layer
        elif weight.is_before_layers:
            place = _FIRST_STAGE
        else:
            place = _LAST_STAGE
        size = math.prod(shard_shape(weight, tensor_parallel))
        table[place, weight.expert is not None, spec.is_trained(weight)] += size
    return table
