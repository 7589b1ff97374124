"""`megarl export`: a checkpoint as a Hugging Face folder, in one process."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from megarl.checkpoint.format import MANIFEST, MODEL, TENSORS, Manifest, read_whole
from megarl.checkpoint.manager import CheckpointManager, step_of
from megarl.config.schema.model import VisionConfig
from megarl.models import adapters, files
from megarl.models.families import Family
from megarl.models.overrides import overridden
from megarl.models.reader import WeightReader
from megarl.models.sharding import saved_shape
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError


def run(source: Path, target: Path, as_adapter: bool = False) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Remove it, or choose another folder.")
    folder, manifest = _find(source)
    spec = ModelSpec.read(folder / MODEL)
    if manifest.config.get("model.vision.train"):
        spec = spec.with_tower(VisionConfig())
    if rank := manifest.config.get("model.lora.rank"):
        spec = spec.with_adapters(rank, manifest.config["model.lora.alpha"])
        spec = replace(spec, lora_experts=manifest.config.get("model.lora.experts", False))
    elif as_adapter:
        raise UserError(f"--adapter: {folder} was trained without model.lora.rank")
    dtype, tensors = getattr(torch, manifest.dtype), read_tensors(folder, spec, "weight")
    if as_adapter:
        adapters.write_adapter(target.resolve(), spec, manifest.config["model.path"], tensors)
    else:
        base = _base(manifest, spec)
        if base and rank:
            frozen = ((name, base.read(name)) for name in spec.with_adapters(0, 0).tensor_shapes())
            tensors = adapters.merged(spec, itertools.chain(tensors, frozen))
        cast = ((name, tensor.to(dtype)) for name, tensor in tensors)
        files.write_model(target.resolve(), spec, Renderer(spec).tokenizer, cast, base)
    print(f"wrote step {manifest.step} to {target}")


def _base(manifest: Manifest, spec: ModelSpec) -> WeightReader | None:
    """A checkpoint holds only what is trained. Any other tensors come from the run's model."""
    may_carry = type(spec.family).is_carried is not Family.is_carried or spec.family.tower
    if not (spec.lora_rank or spec.fixed_shapes() or may_carry):
        return None
    base = files.find_model(path := manifest.config["model.path"])
    with tempfile.TemporaryDirectory() as folder:  # the reader keeps its files open
        base = overridden(base, manifest.config.get("model.overrides", {}), Path(folder))
        reader = WeightReader(replace(base, tower=spec.tower))
    if reader.fingerprint() != manifest.model:
        raise UserError(f"{path} is no longer the model that this checkpoint was trained from")
    return reader


def _find(source: Path) -> tuple[Path, Manifest]:
    if (source / MANIFEST).exists() or (source.is_dir() and step_of(source) is not None):
        return source, read_whole(source)
    for folder in (source / "checkpoints", source):
        if newest := CheckpointManager(folder).newest(print):
            return newest
    raise UserError(f"{source} is neither a checkpoint nor a run that has one")


def read_tensors(folder: Path, spec: ModelSpec, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
    """All tensors of one kind, a few gigabytes at a time."""
    empty = ((name, torch.empty(shape)) for name, shape in spec.tensor_shapes().items())
    for tensors in files.in_shards(empty):
        wanted = {
            f"{kind}/{name}": tensor.view(saved_shape(name, tuple(tensor.shape)))
            for name, tensor in tensors.items()
        }
        dcp.load(wanted, storage_reader=dcp.FileSystemReader(folder / TENSORS), no_dist=True)
        yield from tensors.items()
