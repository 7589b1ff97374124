"""Moves weights between Megatron's shards and Hugging Face's names."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.dist import device
from megarl.models.families import EMBEDDING, HEAD, VALUE_HEAD, Cut
from megarl.models.files import WeightReader
from megarl.models.sharding import fill_shard, join_shards, shard_shape
from megarl.models.spec import ModelSpec, Weight
from megarl.train.model import Policy


def _located(model: Policy) -> Iterator[tuple[Weight, int, str]]:
    """Each weight of the whole model with its pipeline stage, and its name there."""
    sizes = model.spec.stage_sizes(model.config.pipeline_model_parallel_size)
    layers = [(stage, local) for stage, size in enumerate(sizes) for local in range(size)]
    for weight in model.spec.weights():
        if weight.layer is None:
            yield weight, 0 if weight.link is EMBEDDING else len(sizes) - 1, weight.link.megatron
        else:
            stage, local = layers[weight.layer]
            yield weight, stage, f"decoder.layers.{local}.{weight.link.megatron}"


def local_weights(model: Policy) -> Iterator[tuple[str, torch.nn.Parameter, Weight]]:
    """Each parameter on this rank, with the weight that it is a shard of."""
    stage = parallel_state.get_pipeline_model_parallel_rank()
    weights = {name: weight for weight, owner, name in _located(model) if owner == stage}
    if model.spec.tied:
        weights[HEAD.megatron] = model.spec.weight(EMBEDDING)  # the last stage's copy
    return ((name, parameter, weights[name]) for name, parameter in model.named_parameters())


@torch.no_grad()
def load_weights(model: Policy) -> None:
    """Fill every parameter, reading only this rank's shard of it. A value head starts at 0."""
    reader, tp = (
        WeightReader(ModelSpec.read(model.spec.folder)),
        parallel_state.get_tensor_model_parallel_group(),
    )
    for _, parameter, weight in local_weights(model):
        if weight.link is VALUE_HEAD:
            parameter.zero_()
        else:
            fill_shard(model.spec, weight, parameter, tp.rank(), tp.size(), reader.read)
        # Megatron marks shards only where it initialises them. Unmarked, the gradient norm would
        # take them for copies and count one rank's alone.
        is_shard = weight.link.cut is not Cut.WHOLE
        parameter.tensor_model_parallel = is_shard  # type: ignore[attr-defined]


def _buckets(model: Policy, limit: int) -> Iterator[tuple[int, dict[str, Weight]]]:
    """Runs of one stage's weights, by name, of at most `limit` numbers or a single weight."""
    for stage, located in itertools.groupby(_located(model), key=lambda place: place[1]):
        bucket: dict[str, Weight] = {}
        filled = 0
        for weight, _, name in located:
            size = sum(map(math.prod, weight.shapes.values()))
            if bucket and filled + size > limit:
                yield stage, bucket
                bucket, filled = {}, 0
            bucket[name], filled = weight, filled + size
        yield stage, bucket


def stream_weights(
    model: Policy, select: Callable[[torch.Tensor], torch.Tensor] = torch.detach
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every Hugging Face tensor, whole, on every rank, a bucket at a time.

    All ranks must iterate together. A tensor may be a view that the next update changes.
    """
    tp = parallel_state.get_tensor_model_parallel_group()
    pp = parallel_state.get_pipeline_model_parallel_group()
    parameters = dict(model.named_parameters())
    if tp.size() == pp.size() == 1:
        for weight, _, name in _located(model):
            yield from join_shards(model.spec, weight, [select(parameters[name])])
        return
    for stage, bucket in _buckets(model, device.weights_per_bucket()):
        shapes = [shard_shape(weight, tp.size()) for weight in bucket.values()]
        sizes = list(map(math.prod, shapes))
        # A new buffer each time, since vLLM holds on to tensors until their layer is whole.
        if stage == pp.rank():
            flat = torch.cat([select(parameters[name]).flatten() for name in bucket])
        else:
            flat = torch.empty(sum(sizes), dtype=model.config.params_dtype, device=device.current())
        # Shards cross the stages first, so the slow links carry each number once.
        if pp.size() > 1:
            dist.broadcast(flat, group_src=stage, group=pp)
        if tp.size() > 1:
            mine, flat = flat, flat.new_empty(tp.size() * len(flat))
            dist.all_gather_into_tensor(flat, mine, group=tp)
        parts = flat.view(tp.size(), -1).split(sizes, dim=1)
        for weight, shape, rows in zip(bucket.values(), shapes, parts, strict=True):
            shards = rows[:1] if weight.link.cut is Cut.WHOLE else rows
            yield from join_shards(model.spec, weight, [shard.view(shape) for shard in shards])
