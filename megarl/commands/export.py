"""`megarl export`: a checkpoint as a Hugging Face folder, in one process."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from megarl.checkpoint.format import MANIFEST, MODEL, TENSORS, Manifest, read_manifest
from megarl.checkpoint.shelf import Shelf, step_of
from megarl.errors import UserError
from megarl.models import files
from megarl.models.spec import ModelSpec
from megarl.models.text import Text


def run(source: Path, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Remove it, or choose another folder.")
    folder, manifest = _find(source)
    spec = ModelSpec.read(folder / MODEL)
    dtype = getattr(torch, manifest.dtype)
    tensors = ((name, tensor.to(dtype)) for name, tensor in read_tensors(folder, spec, "weight"))
    files.write_model(target.resolve(), spec, Text(spec).tokenizer, tensors)
    print(f"wrote step {manifest.step} to {target}")


def _find(source: Path) -> tuple[Path, Manifest]:
    if (source / MANIFEST).exists() or (source.is_dir() and step_of(source) is not None):
        return source, read_manifest(source)
    for folder in (source / "checkpoints", source):
        if newest := Shelf(folder).newest(print):
            return newest
    raise UserError(f"{source} is neither a checkpoint nor a run that has one")


def read_tensors(folder: Path, spec: ModelSpec, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
    """All tensors of one kind, a few gigabytes at a time."""
    empty = ((name, torch.empty(shape)) for name, shape in spec.tensor_shapes().items())
    for tensors in files.in_shards(empty):
        wanted = {f"{kind}/{name}": tensor for name, tensor in tensors.items()}
        dcp.load(wanted, storage_reader=dcp.FileSystemReader(folder / TENSORS), no_dist=True)
        yield from tensors.items()
