"""Adds LoRA adapters (Hu et al., 2021) to Megatron's parallel linear layers, as forward hooks."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel

from megarl.models.families import ParamMapping, ShardKind
from megarl.models.sharding import pieces, shard_shape
from megarl.models.spec import ModelSpec


class StartingPoint:
    """Lets a model with LoRA adapters compute as it did before any training."""

    _is_at_start = False

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """This context manager makes a LoRA model compute as it did before any training.

        That is the KL reference: the base model, with `model.lora.adapter` if the run has one.
        """
        self._is_at_start = True
        try:
            yield
        finally:
            self._is_at_start = False

    def matrices_of(self, linear: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Return the matrices A and B that an adapted layer applies now, if it applies any."""
        if not self._is_at_start:
            return linear.lora_a, linear.lora_b
        if hasattr(linear, "starting_lora_a"):
            return linear.starting_lora_a, linear.starting_lora_b
        return None


class Adapters(StartingPoint):
    """Gives a model's linear layers the trainable matrices `lora_a` and `lora_b`, and applies them.

    It adapts attention and dense MLPs, and with `spec.lora_experts` the routed experts.

    Args:
        spec: the model, with its LoRA rank and alpha.
        layers: Megatron's decoder layers on this rank.
    """

    def __init__(self, spec: ModelSpec, layers: Any) -> None:
        self._spec = spec
        for layer in layers:
            layer_spec = spec.layer_specs[layer.layer_number - 1]
            for mapping in filter(spec.is_adapted, layer_spec.mappings):
                self._attach(layer, mapping.megatron, mapping)
            if not spec.lora_experts:
                continue
            for mapping in filter(ParamMapping.adapters, layer_spec.expert):
                for number in range(len(layer.mlp.experts.local_experts)):
                    self._attach(layer, mapping.megatron.format(number), mapping)

    def _attach(self, layer: Any, weight_name: str, mapping: ParamMapping) -> None:
        """Give a linear layer this rank's shards of LoRA's A and B, and a hook to apply them."""
        spec = self._spec
        linear = layer.get_submodule(weight_name.removesuffix(".weight"))
        tp = parallel_state.get_tensor_model_parallel_group()
        for name, matrix in zip(("lora_a", "lora_b"), mapping.adapters(), strict=True):
            shape = shard_shape(spec.weight(matrix), tp.size())
            parameter: Any = torch.nn.Parameter(linear.weight.new_empty(shape))
            # The replicated matrix sees only this rank's tokens, so its gradient is summed over TP.
            parameter.sequence_parallel = matrix.shard is ShardKind.WHOLE and tp.size() > 1
            linear.register_parameter(name, parameter)
        source_mask = _source_mask(spec, mapping, tp.rank(), tp.size()).to(linear.weight)
        dither = dither_for(f"{layer.layer_number} {weight_name}", len(linear.weight)).to(
            linear.weight
        )
        scale = spec.lora_alpha / spec.lora_rank

        def add_adapter(_: Any, inputs: tuple[torch.Tensor], result: Any) -> Any:
            matrices = self.matrices_of(linear)
            if matrices is None:
                return result
            lora_a, lora_b = matrices
            low_rank = F.linear(inputs[0], lora_a)  # [tokens, ..., sources x rank]
            if mapping.shard is ShardKind.COLUMNS:
                low_rank = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
            else:
                if mapping.shard.divides:
                    low_rank = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
                lora_b = (source_mask * lora_b[:, None]).flatten(1)  # [outputs, sources x rank]
            output, bias = result
            return add_update(output, F.linear(low_rank * scale, lora_b), dither), bias

        linear.register_forward_hook(add_adapter)


def keep_starting_adapters(model: torch.nn.Module) -> None:
    """Store a frozen copy of each LoRA adapter's current values, to serve as the KL reference."""
    for module in model.modules():
        if hasattr(module, "lora_a"):
            for name in ("lora_a", "lora_b"):
                copy = module.get_parameter(name).detach().clone()
                module.register_buffer(f"starting_{name}", copy, persistent=False)


def add_update(output: torch.Tensor, update: torch.Tensor, dither: torch.Tensor) -> torch.Tensor:
    """Add an adapter's small update to a layer's output so that bfloat16 does not round it away.

    The output has been rounded already, so a plain sum would give it back unchanged wherever the
    update is below half the distance to the next bfloat16 value. Adding a fraction of that distance
    first makes the rounding stochastic, and right on average. An update of zero changes nothing.

    Args:
        output: [..., outputs], of the frozen layer.
        update: [..., outputs], of the adapter.
        dither: [outputs], spread evenly between -0.5 and 0.5.
    """
    if output.dtype == torch.bfloat16:
        frozen = output.detach()
        spacing = frozen - torch.nextafter(frozen, frozen.new_zeros(()))
        update = torch.addcmul(update, spacing, dither)
    return output + update


def dither_for(name: str, size: int) -> torch.Tensor:
    """Return dither values that are spread evenly between -0.5 and 0.5, shuffled by `name`."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    fractions = (torch.randperm(size, generator=generator) + 0.5) / size
    return (fractions - 0.5).clamp(-0.498, 0.498)  # so that bfloat16 rounds none of them to 0.5


def _source_mask(spec: ModelSpec, mapping: ParamMapping, rank: int, ranks: int) -> torch.Tensor:
    """Say for each output row of a fused layer, such as QKV, which projection's adapter feeds it.

    Returns:
        [this rank's output rows, the layer's Hugging Face projections, 1], one-hot.
    """
    weight = spec.weight(mapping)
    sources = list(weight.shapes)
    owners = [
        torch.full([piece.stop - piece.start], sources.index(piece.name))
        for piece in pieces(spec, weight, rank, ranks)
    ]
    return F.one_hot(torch.cat(owners), len(sources))[:, :, None]
