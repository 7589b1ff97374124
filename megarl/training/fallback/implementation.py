"""Loads transformers' own model for training, and gives its tensors the names that megarl uses.

Those are the `ModelSpec`'s. So a family that has a file has the same checkpoints, adapters and
export with either implementation.
"""

import copy
import functools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.models import adapter_start, adapters, traces
from megarl.models.fallback import classes
from megarl.models.fallback.pieces import Piece, saved_pieces
from megarl.models.files import read_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.models.storage import stacks, stored_name
from megarl.training.fallback import probes
from megarl.training.fallback.chunk import TransformersChunk
from megarl.training.fallback.lora import ModuleAdapters
from megarl.training.implementation import Box, Implementation
from megarl.training.lora import keep_starting_adapters
from megarl.training.optimizer import Optimizer
from megarl.utils.errors import UserError

_PARAMETERS_OF_AN_EXPERT = 4  # at most: two weights and two biases


class TransformersImplementation(Implementation):
    """Holds transformers' whole model on every rank."""

    shares_prefixes = False

    def __init__(self, spec: ModelSpec, actor: ActorConfig, dtype: torch.dtype, seed: int) -> None:
        self._spec = spec
        base = read_model(spec.folder, "transformers")  # without adapters or a value head
        model = self._model = _build(base, actor, dtype)
        self._pieces = _locate(base, model)
        self._load(base, dtype)
        if spec.lora_rank:
            model.requires_grad_(False)
        adapted = self._add_adapters(seed) if spec.lora_rank else {}
        logits = probes.examine(model, adapted.values())
        if adapted:
            self.adapters = ModuleAdapters(adapted, spec.lora_alpha / spec.lora_rank)
        if spec.values:
            self._add_value_head()
        chunk = TransformersChunk(spec, model, logits, actor.recompute)
        self.chunks = [chunk]
        self.config = chunk.config

    def stream(
        self,
        select: Callable[[torch.Tensor], torch.Tensor] = torch.detach,
        dtype: torch.dtype | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        select = functools.lru_cache(_PARAMETERS_OF_AN_EXPERT)(select)  # once for a stack
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for weight in self._spec.weights():
            for name in weight.shapes:
                piece = self._pieces[name]
                yield name, piece.view(select(parameters[piece.parameter]))

    def state_boxes(self, optimizer: Optimizer, with_copies: bool) -> Iterator[Box]:
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for name, shape in self._spec.tensor_shapes().items():
            piece = self._pieces[name]
            for kind, start, flat in optimizer.state_of(parameters[piece.parameter]):
                for offset, view in piece.boxes(flat.detach(), start):
                    yield Box(kind, name, shape, offset, view)

    def recording(self) -> AbstractContextManager[traces.Trace]:
        return traces.recording_transformers(self._model)

    @torch.no_grad()
    def _load(self, base: ModelSpec, dtype: torch.dtype) -> None:
        """Fill the model from its files, and leave trainable what `base` says is trained."""
        model = self._model
        reader = WeightReader(base)
        fixed = {self._pieces[name].parameter for name in base.fixed_shapes()}
        in_float32 = model._keep_in_fp32_modules_strict or ()
        tensors = model.state_dict(keep_vars=True)
        for name, tensor in tensors.items():
            if name in fixed:
                tensor.requires_grad_(False)
                if any(re.search(pattern, name) for pattern in in_float32):
                    tensor.data = tensor.data.float()
            elif tensor.requires_grad:
                tensor.data = tensor.data.to(dtype)  # the optimizer has the float32 masters
        for name, piece in self._pieces.items():
            piece.view(tensors[piece.parameter]).copy_(reader.read(name))

    def _add_adapters(self, seed: int) -> dict[str, Any]:
        """Give the adapted linear layers their matrices, and return those layers by name."""
        spec = self._spec
        start = adapter_start.load(spec)
        adapted = {}
        for name, shape in spec.tensor_shapes().items():
            layer, _, matrix = name.removesuffix(".weight").rpartition(".")
            path = self._pieces[f"{layer}.weight"].parameter.removesuffix(".weight")
            module = adapted[path] = self._model.get_submodule(path)
            initial = adapters.initial(stored_name(spec, name), shape, seed, start)
            parameter = torch.nn.Parameter(initial.to(module.weight).contiguous())
            module.register_parameter(matrix.lower(), parameter)
            self._pieces[name] = Piece(f"{path}.{matrix.lower()}", 0, shape)
        if spec.lora_start:
            keep_starting_adapters(self._model)
        return adapted

    def _add_value_head(self) -> None:
        """Give a critic its value head, which starts at 0, and free its LM head."""
        head = self._model.get_output_embeddings()
        shape = (self._spec.values, self._spec.hidden)
        self._model.score = torch.nn.Module()
        self._model.score.weight = torch.nn.Parameter(head.weight.new_zeros(shape))
        self._pieces["score.weight"] = Piece("score.weight", 0, shape)
        head.weight = torch.nn.Parameter(head.weight.new_empty(0), requires_grad=False)
        head.bias = None


def _build(spec: ModelSpec, actor: ActorConfig, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(spec.hf_config)
    config.tie_word_embeddings = spec.tied
    options: dict[str, Any] = {}
    if not classes.has_fused_attention(config):
        options["attn_implementation"] = "eager"
    is_grouped = actor.grouped_gemm
    if is_grouped is None:
        is_grouped = device.is_gpu() and dtype == torch.bfloat16
    if not is_grouped:  # else transformers takes grouped products wherever a model has them
        options["experts_implementation"] = "eager"
    return classes.build(config, dtype, device.current(), **options)


def _locate(spec: ModelSpec, model: Any) -> dict[str, Piece]:
    """Find each of a model's tensors in the parameters and buffers of transformers' model."""
    saved = saved_pieces(model)
    tensors = model.state_dict(keep_vars=True)
    stacked = stacks(spec)
    pieces = {}
    for name, shape in (spec.tensor_shapes() | spec.fixed_shapes()).items():
        if name in saved and saved[name].shape == shape:
            pieces[name] = saved[name]
        elif name in stacked:
            place, expert = stacked[name]
            layer = ".".join(name.split(".")[:3])
            parameter = layer + re.split(r"\.layers\.\d+", place.name)[1]
            start = (expert * place.parts + place.part) * math.prod(shape)
            in_memory = shape[::-1] if place.is_transposed else shape
            pieces[name] = Piece(parameter, start, in_memory, place.is_transposed)

    found = sum(piece.stop - piece.start for piece in pieces.values())
    if found != sum(tensor.numel() for tensor in set(tensors.values())):
        raise UserError(
            f"model.implementation=transformers: its {type(model).__name__} has other tensors than "
            f"megarl's {spec.family.model_type} family. Leave the key unset."
        )
    return pieces
