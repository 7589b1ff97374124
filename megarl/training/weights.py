"""Moves weights between Megatron's shards and Hugging Face's names."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.distributed import device
from megarl.models import adapters
from megarl.models.families import EMBEDDING, HEAD, VALUE_HEAD, ShardKind
from megarl.models.files import WeightReader
from megarl.models.sharding import fill_shard, join_shards, shard_shape
from megarl.models.spec import ModelSpec, Weight
from megarl.training.model import ModelChunk

# What the ranks of a group hold under one name: shards of one weight, or each another expert.
Slot = list[Weight]


def _slots(model: ModelChunk) -> dict[tuple[int, str], Slot]:
    """The whole model, by stage and by the name there."""
    config, spec = model.config, model.spec
    chunks = config.virtual_pipeline_model_parallel_size or 1
    sizes = spec.stage_sizes(config.pipeline_model_parallel_size * chunks)
    layers = [(stage, local) for stage, size in enumerate(sizes) for local in range(size)]
    slots: dict[tuple[int, str], Slot] = {}
    for weight in spec.weights():
        stage, name = 0 if weight.link is EMBEDDING else len(sizes) - 1, weight.link.megatron
        if weight.layer is not None:
            stage, local = layers[weight.layer]
            name = f"decoder.layers.{local}.{name}"
        if weight.expert is not None:
            name = name.format(weight.expert % (spec.experts // config.expert_model_parallel_size))
            if model.has_grouped_experts:
                name = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        slots.setdefault((stage, name), []).append(weight)
    return slots


def local_weights(model: ModelChunk) -> Iterator[tuple[str, torch.nn.Parameter, Weight]]:
    """Each parameter of this chunk, with the weight that it is a shard of."""
    slots, ep_rank = _slots(model), parallel_state.get_expert_model_parallel_rank()
    if model.spec.tied:  # the last stage's copy
        slots[model.stage, HEAD.megatron] = [model.spec.weight(EMBEDDING)]
    for name, parameter in model.named_parameters():
        slot = slots[model.stage, name]
        yield name, parameter, slot[ep_rank % len(slot)]


@torch.no_grad()
def load_weights(chunks: Sequence[ModelChunk], seed: int) -> None:
    """Fill every parameter, reading only this rank's shard of it. A value head starts at 0."""
    spec, tp = chunks[0].spec, parallel_state.get_tensor_model_parallel_group()
    reader = WeightReader(ModelSpec.read(spec.folder))
    new = spec.tensor_shapes() if spec.lora_rank else {}

    def read(name: str, part: tuple[slice, ...]) -> torch.Tensor:
        return (
            adapters.initial(name, new[name], seed)[part]
            if name in new
            else reader.read(name, part)
        )

    parameter: Any
    for _, parameter, weight in itertools.chain.from_iterable(map(local_weights, chunks)):
        if weight.link is VALUE_HEAD:
            parameter.zero_()
        else:
            fill_shard(spec, weight, parameter, tp.rank(), tp.size(), read)
        # Megatron marks shards only where it initialises them. Unmarked, the gradient norm would
        # take them for copies and count one rank's alone.
        parameter.tensor_model_parallel = weight.link.cut is not ShardKind.WHOLE
        # Also without expert parallel, the TP ranks' copies of an expert see different tokens.
        parameter.allreduce = weight.link.cut is not ShardKind.EXPERT


def _buckets(model: ModelChunk, limit: int) -> Iterator[tuple[int, dict[str, Slot]]]:
    """Runs of one stage's slots of one kind, of at most `limit` numbers or a single slot."""
    runs = itertools.groupby(_slots(model).items(), lambda x: (x[0][0], x[1][0].expert is None))
    for (stage, _), run in runs:
        bucket: dict[str, Slot] = {}
        filled = 0
        for (_, name), slot in run:
            size = len(slot) * sum(map(math.prod, slot[0].shapes.values()))
            if bucket and filled + size > limit:
                yield stage, bucket
                bucket, filled = {}, 0
            bucket[name], filled = slot, filled + size
        yield stage, bucket


def stream_weights(
    chunks: Sequence[ModelChunk], select: Callable[[torch.Tensor], torch.Tensor] = torch.detach
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every Hugging Face tensor, whole, on every rank, a bucket at a time.

    All ranks must iterate together. A tensor may be a view that the next update changes.
    """
    tp = parallel_state.get_tensor_model_parallel_group()
    ep = parallel_state.get_expert_model_parallel_group()
    pp = parallel_state.get_pipeline_model_parallel_group()
    spec, dtype = chunks[0].spec, chunks[0].config.params_dtype
    parameters = {(c.stage, name): value for c in chunks for name, value in c.named_parameters()}
    for stage, bucket in _buckets(chunks[0], device.weights_per_bucket()):
        firsts = [slot[0] for slot in bucket.values()]
        group = tp if firsts[0].expert is None else ep
        if group.size() == pp.size() == 1:
            for name, weight in zip(bucket, firsts, strict=True):
                yield from join_shards(spec, weight, [select(parameters[stage, name])])
            continue
        shapes = [shard_shape(weight, tp.size()) for weight in firsts]
        sizes = list(map(math.prod, shapes))
        # A new buffer each time, since vLLM holds on to tensors until their layer is whole.
        if stage % pp.size() == pp.rank():
            flat = torch.cat([select(parameters[stage, name]).flatten() for name in bucket])
        else:
            flat = torch.empty(sum(sizes), dtype=dtype, device=device.current())
        # Shards cross the stages first, so the slow links carry each number once.
        if pp.size() > 1:
            dist.broadcast(flat, group_src=stage % pp.size(), group=pp)
        if group.size() > 1:
            mine, flat = flat, flat.new_empty(group.size() * len(flat))
            dist.all_gather_into_tensor(flat, mine, group=group)
        parts = flat.view(group.size(), -1).split(sizes, dim=1)
        for slot, shape, rows in zip(bucket.values(), shapes, parts, strict=True):
            shards = [row.view(shape) for row in rows]
            for rank, weight in enumerate(slot):
                own = shards if weight.link.cut.divides else [shards[rank]]
                yield from join_shards(spec, weight, own)
