"""Reads a model's safetensors files."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from megarl.models import dequantize, storage
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_FP8_SCALES, _MXFP4_BLOCKS, _MXFP4_SCALES = ("_scale_inv", "_scale"), "_blocks", "_scales"
_WHOLE = (slice(None),)


class WeightReader:
    """Reads parts of tensors without loading the rest. Opening it checks every name and shape."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._stacks = spec, storage.stacks(spec)
        self._file_of: dict[str, tuple[Any, str]] = {}  # each with its name in that file
        self._latest: tuple[str, torch.Tensor] | None = None  # it is read in several pieces
        self.paths = _weight_files(spec.folder)
        for path in self.paths:
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UserError(f"model.path: cannot read {path}: {error}") from None
            self._file_of |= {spec.family.renamed(name): (file, name) for name in file.keys()}  # noqa: SIM118
        expected = spec.tensor_shapes() | spec.fixed_shapes()
        used = {self._check(name, shape) for name, shape in expected.items()}
        head = storage.stored_name(spec, "lm_head.weight")
        others = [name for name in self._file_of if name not in used and not self._is_scale(name)]
        self._carried = [name for name in others if spec.family.is_carried(spec.hf_config, name)]
        for name in set(others).difference(self._carried):
            if name != head and not name.endswith("rotary_emb.inv_freq"):
                raise UserError(f"model.path: config.json has no place for the tensor {name}")
        if spec.tied and head in self._file_of:
            names, rows = ("lm_head.weight", "model.embed_tokens.weight"), (slice(64),)
            if not torch.equal(*(self.read(name, rows) for name in names)):
                raise UserError(
                    "model.path: config.json ties the embeddings, but the files hold a different "
                    "lm_head.weight. Set tie_word_embeddings to false there."
                )

    def read(self, name: str, part: tuple[slice, ...] = _WHOLE) -> torch.Tensor:
        """The tensor that `ModelSpec` names so, indexed by `part`."""
        stored = storage.stored_name(self._spec, name)
        if stored in self._file_of and not self._fp8_scale(stored):
            tensor: torch.Tensor = self._slice(stored)[part]
            return tensor
        if self._latest is None or self._latest[0] != name:
            self._latest = (
                name,
                self._whole(stored) if stored in self._file_of else self._expert(name),
            )
        return self._latest[1][part]

    def fixed(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self.read(name)) for name in self._spec.fixed_shapes())

    def carried(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """What training does not touch, under the files' own names. FP8 becomes `dtype`."""
        for name in self._carried:
            yield name, self._whole(name).to(dtype) if self._fp8_scale(name) else self._whole(name)

    def fingerprint(self) -> str:
        """Names the base model in checkpoints: a checksum of shapes, RoPE and first rows."""
        spec = replace(self._spec, tower=None)
        checksum = zlib.crc32(repr((spec.tensor_shapes(), spec.heads)).encode())
        checksum = zlib.crc32(
            repr(sorted(spec.hf_config.rope_parameters.items())).encode(), checksum
        )
        # Stacked or quantised experts can only be read whole, so a layer's first stands for all.
        is_cheap = not (self._stacks or spec.quantization)
        weights = (w for w in spec.weights() if is_cheap or not w.expert)
        for name in (name for weight in weights for name in weight.shapes):
            checksum = zlib.crc32(self.read(name, (slice(4),)).float().numpy().tobytes(), checksum)
        for name in sorted(n for n in self._file_of if n.startswith(spec.family.tower_names)):
            checksum = zlib.crc32(self._slice(name)[:4].float().numpy().tobytes(), checksum)
        return f"{spec.hf_config.model_type} with {spec.layers} layers, checksum {checksum:08x}"

    def _slice(self, stored: str) -> Any:
        file, name = self._file_of[stored]
        return file.get_slice(name)

    def _fp8_scale(self, stored: str) -> str | None:
        names = (stored + ending for ending in _FP8_SCALES)
        return next((name for name in names if name in self._file_of), None)

    def _is_scale(self, stored: str) -> bool:
        endings = (
            "weight_scale_inv",
            "weight_scale",
            "input_scale",
            "k_scale",
            "v_scale",
            _MXFP4_SCALES,
        )
        return bool(self._spec.quantization) and stored.endswith(endings)

    def _whole(self, stored: str) -> torch.Tensor:
        file, name = self._file_of[stored]
        tensor: torch.Tensor = file.get_tensor(name)
        if not (scale := self._fp8_scale(stored)):
            return tensor
        block = (self._spec.quantization or {}).get("weight_block_size")
        block = block or ((128, 128) if scale.endswith("_inv") else None)
        return dequantize.fp8(tensor, self._whole(scale), block)

    def _expert(self, name: str) -> torch.Tensor:
        place, expert = self._stacks[name]
        if place.name in self._file_of:
            return storage.own_part(place, self._slice(place.name)[expert])
        packed = (
            self._slice(place.name + ending)[expert] for ending in (_MXFP4_BLOCKS, _MXFP4_SCALES)
        )
        return dequantize.mxfp4(*packed)

    def _check(self, name: str, shape: tuple[int, ...]) -> str:
        """Returns the name of the file's tensor that holds this one."""
        spec, stored = self._spec, storage.stored_name(self._spec, name)
        if stored not in self._file_of and name in self._stacks:
            place, _ = self._stacks[name]
            if place.name + _MXFP4_SCALES in self._file_of:
                stored, shape = (
                    place.name + _MXFP4_BLOCKS,
                    (spec.experts, shape[0], shape[1] // 32, 16),
                )
            else:
                stored, shape = place.name, storage.stack_shape(spec, place, shape)
        if stored not in self._file_of:
            raise UserError(f"model.path: the files in {spec.folder} lack the tensor {stored}")
        if (found := tuple((view := self._slice(stored)).get_shape())) != shape:
            raise UserError(f"model.path: {stored} has shape {found}; config.json says {shape}")
        if view.get_dtype().startswith("F8") and not self._fp8_scale(stored):
            raise UserError(f"model.path: {stored} is in FP8, but the files lack its scales")
        return stored


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / INDEX).exists():
        raise UserError(f"model.path: {folder} has neither model.safetensors nor {INDEX}")
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]
