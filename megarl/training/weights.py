"""Loads Hugging Face tensors into Megatron's shards, and gathers the shards back into them."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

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

# The weights behind one parameter name: a single one, or for an expert one for each EP rank.
Slot = list[Weight]


def _slots(model: ModelChunk) -> dict[tuple[int, str], Slot]:
    """Every weight of the model, by pipeline stage and by its parameter's name on that stage."""
    config, spec = model.config, model.spec
    chunks = config.virtual_pipeline_model_parallel_size or 1
    sizes = spec.stage_sizes(config.pipeline_model_parallel_size * chunks)
    layers = [(stage, local) for stage, size in enumerate(sizes) for local in range(size)]
    slots: dict[tuple[int, str], Slot] = {}
    for weight in spec.weights():
        is_first = weight.mapping is EMBEDDING or weight.is_towers
        stage, name = 0 if is_first else len(sizes) - 1, weight.mapping.megatron
        if weight.layer is not None:
            stage, local = layers[weight.layer]
            name = f"decoder.layers.{local}.{name}"
        if weight.expert is not None:
            name = name.format(weight.expert % (spec.experts // config.expert_model_parallel_size))
            if model.has_te_grouped_experts:  # expert 3 is `linear_fc1.weight3` there
                name = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        slots.setdefault((stage, name), []).append(weight)
    return slots


def local_weights(model: ModelChunk) -> Iterator[tuple[str, torch.nn.Parameter, Weight]]:
    """Each parameter of this chunk, with the weight that it is a shard of."""
    slots, ep_rank = _slots(model), parallel_state.get_expert_model_parallel_rank()
    if model.spec.tied:  # the last stage has a copy of the embedding
        slots[model.stage, HEAD.megatron] = [model.spec.weight(EMBEDDING)]
    for name, parameter in model.named_parameters():
        slot = slots[model.stage, name]
        yield name, parameter, slot[ep_rank % len(slot)]


@torch.no_grad()
def load_weights(chunks: Sequence[ModelChunk], seed: int) -> None:
    """Fill every parameter, reading only this rank's shard of it. A value head starts at 0."""
    spec, tp = chunks[0].spec, parallel_state.get_tensor_model_parallel_group()
    reader = WeightReader(replace(ModelSpec.read(spec.folder), tower=spec.tower))
    new = spec.tensor_shapes() if spec.lora_rank else {}
    start = adapter_start.load(spec)

    def read(name: str, part: tuple[slice, ...]) -> torch.Tensor:
        if name not in new:
            return reader.read(name, part)
        return adapters.initial(stored_name(spec, name), new[name], seed, start)[part]

    parameter: Any
    for _, parameter, weight in itertools.chain.from_iterable(map(local_weights, chunks)):
        if weight.mapping is VALUE_HEAD:
            parameter.zero_()
        else:
            fill_shard(spec, weight, parameter, tp.rank(), tp.size(), read)
        shard = weight.mapping.shard
        megatron_optimizer.mark(parameter, shard is not ShardKind.WHOLE, shard is ShardKind.EXPERT)
    if spec.lora_start:
        for chunk in chunks:
            keep_starting_adapters(chunk)


def _buckets(model: ModelChunk, limit: int) -> Iterator[tuple[int, dict[str, Slot]]]:
    """Groups slots for one collective: one stage, experts or not, at most `limit` elements."""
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
    chunks: Sequence[ModelChunk],
    select: Callable[[torch.Tensor], torch.Tensor] = torch.detach,
    dtype: torch.dtype | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every Hugging Face tensor, unsharded, on every rank, gathered a bucket at a time.

    All ranks must iterate together. A tensor may be a view that the next update changes.
    `select` maps a parameter to the tensor of its shape that is gathered, such as its gradient;
    `dtype` is that tensor's, where it is not the parameter's.
    """
    tp = parallel_state.get_tensor_model_parallel_group()
    ep = parallel_state.get_expert_model_parallel_group()
    pp = parallel_state.get_pipeline_model_parallel_group()
    spec, dtype = chunks[0].spec, dtype or chunks[0].config.params_dtype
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
        # Broadcast before gathering, so that the links between nodes carry each element once.
        if pp.size() > 1:
            dist.broadcast(flat, group_src=stage % pp.size(), group=pp)
        if group.size() > 1:
            mine, flat = flat, flat.new_empty(group.size() * len(flat))
            dist.all_gather_into_tensor(flat, mine, group=group)
        parts = flat.view(group.size(), -1).split(sizes, dim=1)
        for slot, shape, rows in zip(bucket.values(), shapes, parts, strict=True):
            shards = [row.view(shape) for row in rows]
            for rank, weight in enumerate(slot):
                own = shards if weight.mapping.shard.divides else [shards[rank]]
                yield from join_shards(spec, weight, own)
