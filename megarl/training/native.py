"""Runs a family that has a file on Megatron's own layers, at any parallel layout."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from megatron.core import parallel_state

from megarl.compat import megatron_cpu
from megarl.config import ActorConfig
from megarl.models.families import HEAD, ShardKind
from megarl.models.sharding import boxes
from megarl.models.spec import ModelSpec
from megarl.models.traces import Trace
from megarl.training.experts import ExpertLoad
from megarl.training.implementation import Box, Implementation
from megarl.training.lora import Adapters
from megarl.training.model import ModelChunk, recording, transformer_config
from megarl.training.optimizer import Optimizer
from megarl.training.routing import Routers
from megarl.training.weights import Place, load_weights, local_weights, stream_weights


class MegatronImplementation(Implementation):
    """Holds this rank's shards of its pipeline stages of Megatron's GPTModel."""

    def __init__(self, spec: ModelSpec, actor: ActorConfig, dtype: torch.dtype, seed: int) -> None:
        self._spec = spec
        self.config = transformer_config(spec, dtype, actor)
        with megatron_cpu.cuda_names():
            numbers = range(actor.virtual_pipeline)
            self.chunks = [ModelChunk(spec, self.config, actor, number) for number in numbers]
        layers = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        if spec.lora_rank:
            self.adapters = Adapters(spec, layers)
        if spec.experts:
            self.experts = ExpertLoad(spec, layers, actor)
            self.routers = Routers(spec, layers, actor.routing_replay)
        load_weights(self.chunks, seed)

    def stream(
        self,
        select: Callable[[torch.Tensor], torch.Tensor] = torch.detach,
        dtype: torch.dtype | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        return stream_weights(self.chunks, select, dtype)

    def state_boxes(self, optimizer: Optimizer, with_copies: bool) -> Iterator[Box]:
        spec = self._spec
        tp = parallel_state.get_tensor_model_parallel_group()
        for name, place, weight in itertools.chain.from_iterable(map(local_weights, self.chunks)):
            is_tied_copy = name == HEAD.megatron and spec.tied
            is_copy = is_tied_copy or (weight.mapping.shard is ShardKind.WHOLE and tp.rank() > 0)
            if is_copy and not with_copies:
                continue
            width = math.prod(place.shard().shape[1:])
            for kind, start, flat in _parts_at(optimizer, place):
                located = boxes(spec, weight, tp.rank(), tp.size(), flat, start, width)
                for source, offset, view in located:
                    yield Box(kind, source, weight.shapes[source], offset, view)

    def recording(self) -> AbstractContextManager[Trace]:
        return recording(self.chunks)


def _parts_at(optimizer: Optimizer, place: Place) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Yield this data-parallel rank's slice of one weight's master copy and Adam's moments.

    Each comes with its name, and with where it starts in the weight's flattened shard. In a stack
    of experts, the rank's slice of the parameter may begin or end within an expert, or miss it.
    """
    size = place.shard().numel()
    first = size * (place.index_in_stack or 0)
    for kind, start, flat in optimizer.state_of(place.parameter):
        low = max(start, first)
        high = min(start + len(flat), first + size)
        if low < high:
            yield kind, low - first, flat.detach()[low - start : high - start]
