"""Initialises LoRA adapters, and merges them into the weights that they adapt.

An adapter (Hu et al., 2021) turns a weight W into W + alpha / rank * B A. Its matrices have PEFT's
names: `q_proj.lora_A.weight` and `q_proj.lora_B.weight` belong to `q_proj.weight`. The engine and
every export get their weights from `merged`, so they hold the same model.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping

import torch

from megarl.models import adapter_start
from megarl.models.reader import WeightReader
from megarl.models.rounding import round_stochastically
from megarl.models.spec import ModelSpec
from megarl.models.storage import NamedTensors, stored_name


def initial(
    name: str, shape: tuple[int, ...], seed: int, start: Mapping[str, torch.Tensor] | None = None
) -> torch.Tensor:
    """Return the value that one of LoRA's matrices has before training, the same at any layout.

    Args:
        name: the matrix's name as the model's files would spell it, which also seeds it.
        shape: [rank, inputs] for A, [outputs, rank] for B.
        seed: the run's seed.
        start: the matrices of `model.lora.adapter`. One that is not among them starts as in PEFT,
            with A uniform and B zero.
    """
    if start and name in start:
        return start[name]
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    uniform = torch.rand(shape, generator=generator) * 2 - 1
    return uniform / math.sqrt(shape[1])


def merged(spec: ModelSpec, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a model's whole tensors with each LoRA adapter added to its weight.

    An adapter's two matrices must come before their weight in `tensors`, and are not yielded.
    """
    waiting: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        module = name.removesuffix("weight")
        if ".lora_" in name:
            waiting[name] = tensor
        elif f"{module}lora_A.weight" in waiting:
            lora_a = waiting.pop(f"{module}lora_A.weight").float()
            lora_b = waiting.pop(f"{module}lora_B.weight").float()
            scale = spec.lora_alpha / spec.lora_rank
            factors = (lora_a.T, lora_b.T) if name in spec.family.input_major else (lora_b, lora_a)
            exact = torch.addmm(tensor.float(), *factors, alpha=scale)
            if tensor.dtype == torch.bfloat16:
                yield name, round_stochastically(name, exact)
            else:
                yield name, exact
        else:
            yield name, tensor


def merged_into_files(
    spec: ModelSpec, adapters: NamedTensors, base: WeightReader, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors of a model on disk with LoRA adapters merged in, without a trainer.

    Everything is cast to `dtype` before the merge, as the trainer holds it, so the result equals
    what a run with these adapters gives its engine.
    """
    names = spec.with_adapters(0, 0).tensor_shapes()
    frozen = ((name, base.read(name)) for name in names)
    tensors = itertools.chain(adapters, frozen)
    return merged(spec, ((name, tensor.to(dtype)) for name, tensor in tensors))


def starting_policy(spec: ModelSpec, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the model with `model.lora.adapter` merged in, for an engine that has no trainer."""
    start = adapter_start.load(spec)
    adapters = (
        (name, initial(stored_name(spec, name), shape, 0, start))
        for name, shape in spec.tensor_shapes().items()
    )
    return merged_into_files(spec, adapters, WeightReader(spec.with_adapters(0, 0)), dtype)
