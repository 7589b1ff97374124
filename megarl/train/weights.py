"""Moves weights between Megatron's shards and Hugging Face's names."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.dist import device
from megarl.models.families import EMBEDDING, HEAD, Cut
from megarl.models.files import WeightReader
from megarl.models.sharding import fill_shard, join_shards
from megarl.models.spec import Weight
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
    """Fill every parameter, reading only this rank's shard of it."""
    reader, tp = WeightReader(model.spec), parallel_state.get_tensor_model_parallel_group()
    for _, parameter, weight in local_weights(model):
        fill_shard(model.spec, weight, parameter, tp.rank(), tp.size(), reader.read)
        # Megatron marks shards only where it initialises them. Unmarked, the gradient norm would
        # take them for copies and count one rank's alone.
        is_shard = weight.link.cut is not Cut.WHOLE
        parameter.tensor_model_parallel = is_shard  # type: ignore[attr-defined]


def stream_weights(
    model: Policy, select: Callable[[torch.Tensor], torch.Tensor] = torch.detach
) -> Iterator[tuple[str, torch.Tensor]]:
    """Every Hugging Face tensor, whole, on every rank, one parameter at a time.

    All ranks must iterate together. A tensor may be a view that the next update changes.
    """
    tp = parallel_state.get_tensor_model_parallel_group()
    pp = parallel_state.get_pipeline_model_parallel_group()
    parameters = dict(model.named_parameters())
    for weight, stage, name in _located(model):
        if stage == pp.rank():
            shard = select(parameters[name])
            shards = [shard]
            if tp.size() > 1 and weight.link.cut is not Cut.WHOLE:
                shards = [torch.empty_like(shard) for _ in range(tp.size())]
                dist.all_gather(shards, shard, group=tp)
            tensors = dict(join_shards(model.spec, weight, shards))
        else:
            tensors = {
                hf_name: torch.empty(
                    shape, dtype=model.config.params_dtype, device=device.current()
                )
                for hf_name, shape in weight.shapes.items()
            }
        for hf_name, tensor in tensors.items():
            if pp.size() > 1:
                dist.broadcast(tensor, group_src=stage, group=pp)
            yield hf_name, tensor
