"""Loads Hugging Face tensors into Megatron's shards, and gathers the shards back into them."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.compat import megatron_optimizer
from megarl.distributed import device
from megarl.models import adapter_start, adapters
from megarl.models.families import EMBEDDING, HEAD, VALUE_HEAD, ShardKind
from megarl.models.reader import WeightReader
from megarl.models.sharding import fill_shard, join_shards, shard_shape
from megarl.models.spec import ModelSpec, Weight
from megarl.models.storage import stored_name
from megarl.training.lora import keep_starting_adapters
from megarl.training.model import ModelChunk

# The weights behind one parameter name. An expert's name has one on each expert-parallel rank, and
# any other name has just one.
Slot = list[Weight]

# Grouped experts have one parameter for all, or with Transformer Engine a numbered one for each.
_GROUPED = re.compile(r"(.*mlp\.experts)\.(linear_fc\d\.(?:weight|bias))(\d*)")
_PARAMETERS_OF_AN_EXPERT = 4  # at most: two weights and two biases


class Place(NamedTuple):
    """Says where a rank keeps its shard of one of the model's weights.

    Attributes:
        index_in_stack: the shard's index, if the parameter stacks a layer's experts.
    """

    parameter: torch.nn.Parameter
    index_in_stack: int | None = None

    def shard(self, select: Callable[[torch.Tensor], torch.Tensor] = torch.detach) -> torch.Tensor:
        """Return a view of the shard, in the parameter or in what `select` makes of it."""
        whole = select(self.parameter)
        return whole if self.index_in_stack is None else whole[self.index_in_stack]


@torch.no_grad()
def load_weights(chunks: Sequence[ModelChunk], seed: int) -> None:
    """Fill this rank's parameters from the model's files, reading only its own shard of each.

    A critic's value head starts at 0. `seed` initialises LoRA adapters.
    """
    spec = chunks[0].spec
    tp = parallel_state.get_tensor_model_parallel_group()
    reader = WeightReader(replace(ModelSpec.read(spec.folder), tower=spec.tower))
    adapter_shapes = spec.tensor_shapes() if spec.lora_rank else {}
    start = adapter_start.load(spec)
    fixed = dict(reader.fixed())

    def read(name: str, part: tuple[slice, ...]) -> torch.Tensor:
        if name not in adapter_shapes:
            return reader.read(name, part)
        return adapters.initial(stored_name(spec, name), adapter_shapes[name], seed, start)[part]

    for chunk in chunks:
        for _, place, weight in local_weights(chunk):
            if weight.mapping is VALUE_HEAD:
                place.shard().zero_()
            else:
                fill_shard(spec, weight, place.shard(), tp.rank(), tp.size(), read)
            kind = weight.mapping.shard
            megatron_optimizer.mark(
                place.parameter, kind is not ShardKind.WHOLE, kind is ShardKind.EXPERT
            )
        for layer in chunk.decoder.layers:
            index = layer.layer_number - 1
            for name in spec.layer_specs[index].buffers:
                layer.get_buffer(name).copy_(fixed[f"model.layers.{index}.{name}"])
        if spec.lora_start:
            keep_starting_adapters(chunk)


def local_weights(model: ModelChunk) -> Iterator[tuple[str, Place, Weight]]:
    """Yield each weight of a pipeline stage: its name, its shard's place, and its description."""
    slots = _slots(model)
    if model.spec.tied:  # the last stage has a copy of the embedding
        slots[model.stage, HEAD.megatron] = [model.spec.weight(EMBEDDING)]
    ep_rank = parallel_state.get_expert_model_parallel_rank()
    for name, place in _places(model):
        slot = slots[model.stage, name]
        yield name, place, slot[ep_rank % len(slot)]


def _places(model: ModelChunk) -> Iterator[tuple[str, Place]]:
    """Yield the place of each shard of a pipeline stage, under its name in the weight mappings.

    The mappings name each expert's weights as Megatron does when the experts are not grouped.
    """
    for name, parameter in model.named_parameters():
        grouped = _GROUPED.fullmatch(name)
        if not grouped:
            yield name, Place(parameter)
            continue
        experts, within, number = grouped.groups()
        if number:
            yield f"{experts}.local_experts.{number}.{within}", Place(parameter)
        else:
            for index in range(len(parameter)):
                yield f"{experts}.local_experts.{index}.{within}", Place(parameter, index)


def stream_weights(
    chunks: Sequence[ModelChunk],
    select: Callable[[torch.Tensor], torch.Tensor] = torch.detach,
    dtype: torch.dtype | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield every tensor of the model on every rank, whole and under its Hugging Face name.

    They are gathered a bucket at a time, so all ranks must iterate together. A tensor may be a view
    that the next update changes.

    Args:
        chunks: this rank's pipeline stages.
        select: maps a parameter to the tensor of its shape that is gathered, such as its gradient.
        dtype: that tensor's, if it is not the parameter's.
    """
    tp = parallel_state.get_tensor_model_parallel_group()
    ep = parallel_state.get_expert_model_parallel_group()
    pp = parallel_state.get_pipeline_model_parallel_group()
    spec = chunks[0].spec
    dtype = dtype or chunks[0].config.params_dtype
    places = {(chunk.stage, name): place for chunk in chunks for name, place in _places(chunk)}
    select = functools.lru_cache(_PARAMETERS_OF_AN_EXPERT)(select)  # once for a stack of experts
    for stage, bucket in _buckets(chunks[0], device.weights_per_bucket()):
        slots = list(bucket.values())
        group = tp if slots[0][0].expert is None else ep
        if group.size() == pp.size() == 1:
            for name, slot in bucket.items():
                yield from join_shards(spec, slot[0], [places[stage, name].shard(select)])
            continue
        shapes = [shard_shape(slot[0], tp.size()) for slot in slots]
        sizes = [math.prod(shape) for shape in shapes]
        owner = stage % pp.size()
        # A new buffer each time, since vLLM holds on to tensors until their layer is whole.
        if owner == pp.rank():
            flat = torch.cat([places[stage, name].shard(select).flatten() for name in bucket])
        else:
            flat = torch.empty(sum(sizes), dtype=dtype, device=device.current())
        # Broadcast before gathering, so that the links between nodes carry each element once.
        if pp.size() > 1:
            dist.broadcast(flat, group_src=owner, group=pp)
        parts = _all_gather(flat, group).split(sizes, dim=1)
        for slot, shape, rows in zip(slots, shapes, parts, strict=True):
            shards = [row.view(shape) for row in rows]
            for rank, weight in enumerate(slot):
                of_weight = shards if weight.mapping.shard.divides else [shards[rank]]
                yield from join_shards(spec, weight, of_weight)


def _all_gather(flat: torch.Tensor, group: Any) -> torch.Tensor:
    """Gather a vector from every rank of a process group, as [ranks, length]."""
    if group.size() == 1:
        return flat[None]
    gathered = flat.new_empty(group.size() * len(flat))
    dist.all_gather_into_tensor(gathered, flat, group=group)
    return gathered.view(group.size(), -1)


def _slots(model: ModelChunk) -> dict[tuple[int, str], Slot]:
    """Map each (pipeline stage, Megatron parameter name) to the model weights behind it."""
    config = model.config
    spec = model.spec
    virtual_stages = config.virtual_pipeline_model_parallel_size or 1
    sizes = spec.stage_sizes(config.pipeline_model_parallel_size * virtual_stages)
    layer_places = [(stage, index) for stage, size in enumerate(sizes) for index in range(size)]
    slots: dict[tuple[int, str], Slot] = {}
    for weight in spec.weights():
        name = weight.mapping.megatron
        if weight.layer is not None:
            stage, index = layer_places[weight.layer]
            name = f"decoder.layers.{index}.{name}"
        elif weight.is_before_layers:
            stage = 0
        else:
            stage = len(sizes) - 1
        if weight.expert is not None:
            experts_per_rank = spec.experts // config.expert_model_parallel_size
            name = name.format(weight.expert % experts_per_rank)
        slots.setdefault((stage, name), []).append(weight)
    return slots


def _buckets(model: ModelChunk, limit: int) -> Iterator[tuple[int, dict[str, Slot]]]:
    """Group a model's weights for gathering, and yield each group with its pipeline stage.

    A group has at most `limit` elements, unless it is a single weight. Experts are gathered over
    other ranks than the rest, so they get groups of their own.
    """

    def stage_and_kind(item: tuple[tuple[int, str], Slot]) -> tuple[int, bool]:
        (stage, _), slot = item
        return stage, slot[0].expert is None

    for (stage, _), items in itertools.groupby(_slots(model).items(), stage_and_kind):
        bucket: dict[str, Slot] = {}
        filled = 0
        for (_, name), slot in items:
            size = len(slot) * sum(math.prod(shape) for shape in slot[0].shapes.values())
            if bucket and filled + size > limit:
                yield stage, bucket
                bucket = {}
                filled = 0
            bucket[name] = slot
            filled += size
        yield stage, bucket
