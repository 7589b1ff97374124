"""Reads a model's tensors, or parts of them, from its safetensors files."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from megarl.models import dequantize, storage
from megarl.models.families import Stacked
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# What quantised files add to a weight's name, for its scales or its packed values.
_FP8_SCALES = ("_scale_inv", "_scale")
_MXFP4_BLOCKS = "_blocks"
_MXFP4_SCALES = "_scales"
_ALL_SCALES = (
    "_scale_inv",
    "weight_scale",
    "input_scale",
    "k_scale",
    "v_scale",
    _MXFP4_SCALES,
)
_DEFAULT_FP8_BLOCK = (128, 128)
_WHOLE = (slice(None),)


class WeightReader:
    """Reads parts of a model's tensors without loading the rest, and dequantises them.

    Opening it checks that the files have every tensor of the config, in its shape, and no other.
    In the methods, `name` is what `ModelSpec` calls a tensor, and `stored` what the files call it.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._stacks = storage.stacks(spec)
        # For each stored name, the open file and the spelling there, which may be an older one.
        self._file_of: dict[str, tuple[Any, str]] = {}
        # The last tensor that had to be decoded whole, since it is read in several parts.
        self._decoded: tuple[str, torch.Tensor] | None = None
        self.paths = _weight_files(spec.folder)
        for path in self.paths:
            self._open(path)
        expected = spec.tensor_shapes() | spec.fixed_shapes()
        used = {self._find(name, shape) for name, shape in expected.items()}
        others = [name for name in self._file_of if name not in used and not self._is_scale(name)]
        self._carried = [name for name in others if spec.family.is_carried(spec.hf_config, name)]
        self._check_unused(set(others).difference(self._carried))

    def read(self, name: str, part: tuple[slice, ...] = _WHOLE) -> torch.Tensor:
        """Return `tensor[part]` of one of the model's tensors, in float32 if it was quantised."""
        stored = storage.stored_name(self._spec, name)
        if stored in self._file_of and not self._slice(stored).get_shape():
            return self._whole(stored)  # a number
        if stored in self._file_of and not self._fp8_scale(stored):
            tensor: torch.Tensor = self._slice(stored)[part]
            return tensor
        container = None if stored in self._file_of else self._spec.family.container(name)
        if container:
            piece = container[0]
            return piece.view(self._whole(storage.stored_name(self._spec, piece.parameter)))[part]
        if self._decoded is None or self._decoded[0] != name:
            whole = self._whole(stored) if stored in self._file_of else self._expert(name)
            self._decoded = (name, whole)
        return self._decoded[1][part]

    def fixed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors that are used but never trained, such as routers' choice biases."""
        return ((name, self.read(name)) for name in self._spec.fixed_shapes())

    def carried(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the model files' tensors that training ignores but the export must include.

        Those in FP8 are dequantised to `dtype`. The others keep their own.
        """
        for stored in self._carried:
            tensor = self._whole(stored)
            yield stored, tensor.to(dtype) if self._fp8_scale(stored) else tensor

    def fingerprint(self) -> str:
        """Return a short text that identifies the base model, so that a resume can refuse another.

        It has a checksum of the shapes, the RoPE settings and each tensor's first rows. Stored
        checkpoints hold it, so it must never change for the same files.
        """
        spec = replace(self._spec, tower=None)
        checksum = zlib.crc32(repr((spec.tensor_shapes(), spec.heads)).encode())
        rope = sorted((getattr(spec.hf_config, "rope_parameters", None) or {}).items())
        checksum = zlib.crc32(repr(rope).encode(), checksum)
        # Stacked or quantised experts can only be read whole, so a layer's first stands for all.
        reads_all_experts = not (self._stacks or spec.quantization)
        for weight in spec.weights():
            if reads_all_experts or not weight.expert:
                for name in weight.shapes:
                    checksum = _add_to_checksum(self.read(name, (slice(4),)), checksum)
        for stored in sorted(self._file_of):
            if stored.startswith(spec.family.tower_names) and self._slice(stored).get_shape():
                checksum = _add_to_checksum(self._slice(stored)[:4], checksum)
        return f"{spec.hf_config.model_type} with {spec.layers} layers, checksum {checksum:08x}"

    def _open(self, path: Path) -> None:
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"model.path: cannot read {path}: {error}") from None
        spellings = file.keys()
        for spelling in spellings:
            self._file_of[self._spec.family.renamed(spelling)] = (file, spelling)

    def _find(self, name: str, shape: tuple[int, ...]) -> str:
        """Return a weight's name in the model's safetensors files, after checking its shape."""
        spec = self._spec
        stored = storage.stored_name(spec, name)
        if stored not in self._file_of and name in self._stacks:
            place = self._oriented(name, shape)
            if place.name + _MXFP4_SCALES in self._file_of:
                stored = place.name + _MXFP4_BLOCKS
                shape = (spec.experts, shape[0], shape[1] // 32, 16)
            else:
                stored = place.name
                shape = storage.stack_shape(spec, place, shape)
        container = None if stored in self._file_of else spec.family.container(name)
        if container and storage.stored_name(spec, container[0].parameter) in self._file_of:
            stored = storage.stored_name(spec, container[0].parameter)
            shape = container[1]
        if stored not in self._file_of:
            raise UserError(f"model.path: the files in {spec.folder} lack the tensor {stored}")
        view = self._slice(stored)
        found = tuple(view.get_shape())
        if found != shape:
            raise UserError(f"model.path: {stored} has shape {found}; config.json says {shape}")
        if view.get_dtype().startswith("F8") and not self._fp8_scale(stored):
            raise UserError(f"model.path: {stored} is in FP8, but the files lack its scales")
        return stored

    def _oriented(self, name: str, shape: tuple[int, ...]) -> Stacked:
        """Return an expert's place in its stack, and note if these files do not transpose that."""
        place, expert = self._stacks[name]
        if place.is_told_by_shape and place.name in self._file_of:
            plain = place._replace(is_transposed=False)
            found = tuple(self._slice(place.name).get_shape())
            if found == storage.stack_shape(self._spec, plain, shape):
                self._stacks[name] = (plain, expert)
        return self._stacks[name][0]

    def _check_unused(self, unused: set[str]) -> None:
        """Refuse a model whose files have tensors that its config lacks, unless redundant."""
        family = self._spec.family
        head = storage.stored_name(self._spec, family.head_name)
        for stored in sorted(unused):
            if stored != head and not family.is_redundant(stored):
                raise UserError(f"model.path: config.json has no place for the tensor {stored}")
        if self._spec.tied and head in self._file_of:
            first_rows = (slice(64),)
            embedding = self.read(family.embedding_name, first_rows)
            if not torch.equal(self.read(family.head_name, first_rows), embedding):
                raise UserError(
                    "model.path: config.json ties the embeddings, but the files hold a different "
                    f"{head}. Set tie_word_embeddings to false there."
                )

    def _slice(self, stored: str) -> Any:
        file, spelling = self._file_of[stored]
        return file.get_slice(spelling)

    def _fp8_scale(self, stored: str) -> str | None:
        """Return the stored name of a tensor's FP8 scales, or None if it has none."""
        for ending in _FP8_SCALES:
            if stored + ending in self._file_of:
                return stored + ending
        return None

    def _is_scale(self, stored: str) -> bool:
        return bool(self._spec.quantization) and stored.endswith(_ALL_SCALES)

    def _whole(self, stored: str) -> torch.Tensor:
        """Read all of a stored tensor, and apply its FP8 scales if it has any."""
        file, spelling = self._file_of[stored]
        tensor: torch.Tensor = file.get_tensor(spelling)
        scale = self._fp8_scale(stored)
        if scale is None:
            return tensor
        return dequantize.fp8(tensor, self._whole(scale), self._fp8_block(scale))

    def _fp8_block(self, scale: str) -> Sequence[int] | None:
        """Return the rows and columns that share each of these scales, if blocks do."""
        block = (self._spec.quantization or {}).get("weight_block_size")
        return block or (_DEFAULT_FP8_BLOCK if scale.endswith("_inv") else None)

    def _expert(self, name: str) -> torch.Tensor:
        """Read one expert's tensor out of a stack of all experts, which may be quantised."""
        place, expert = self._stacks[name]
        if place.name in self._file_of:
            tensor = self._slice(place.name)[expert]
            scale = self._fp8_scale(place.name)
            if scale:
                tensor = dequantize.fp8(tensor, self._slice(scale)[expert], self._fp8_block(scale))
            return storage.own_part(place, tensor)
        blocks = self._slice(place.name + _MXFP4_BLOCKS)[expert]
        scales = self._slice(place.name + _MXFP4_SCALES)[expert]
        return dequantize.mxfp4(blocks, scales)


def _add_to_checksum(tensor: torch.Tensor, checksum: int) -> int:
    return zlib.crc32(tensor.float().numpy().tobytes(), checksum)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).exists():
        raise UserError(f"model.path: {folder} has neither {SINGLE_FILE} nor {INDEX}")
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]
