"""LoRA beside Megatron's parallel linear layers, as hooks that leave the layers as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel

from megarl.models.families import ParamMapping, ShardKind
from megarl.models.sharding import pieces, shard_shape
from megarl.models.spec import ModelSpec


class Adapters:
    def __init__(self, spec: ModelSpec, layers: Any) -> None:
        self.spec, self._is_on = spec, True
        for layer in layers:
            for link in filter(ParamMapping.adapters, spec.family.layer):
                self._attach(layer.get_submodule(link.megatron.removesuffix(".weight")), link)

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        self._is_on = False
        yield
        self._is_on = True

    def _attach(self, linear: Any, link: ParamMapping) -> None:
        spec, tp = self.spec, parallel_state.get_tensor_model_parallel_group()
        for name, part in zip(("lora_a", "lora_b"), link.adapters(), strict=True):
            shape = shard_shape(spec.weight(part), tp.size())
            parameter: Any = torch.nn.Parameter(linear.weight.new_empty(shape))
            # The whole one sees this rank's tokens alone, so Megatron must sum its gradient.
            parameter.sequence_parallel = part.cut is ShardKind.WHOLE and tp.size() > 1
            linear.register_parameter(name, parameter)

        # A fused layer has an adapter for each source. This says which one feeds each row.
        sources = list(link.sources)
        runs = pieces(spec, spec.weight(link), tp.rank(), tp.size())
        owners = [torch.full([run.stop - run.start], sources.index(run.name)) for run in runs]
        feeds = F.one_hot(torch.cat(owners), len(sources)).to(linear.weight)[:, :, None]

        def add(_: Any, inputs: tuple[torch.Tensor], result: tuple[torch.Tensor, Any]) -> Any:
            if not self._is_on:
                return result
            low, up = F.linear(inputs[0], linear.lora_a), linear.lora_b
            if link.cut is ShardKind.COLUMNS:
                low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low)
            else:
                low = tensor_parallel.gather_from_sequence_parallel_region(low)
                up = (feeds * up[:, None]).flatten(1)
            return result[0] + F.linear(low * (spec.lora_alpha / spec.lora_rank), up), result[1]

        linear.register_forward_hook(add)
