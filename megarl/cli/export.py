"""`megarl export` turns a checkpoint into a Hugging Face folder or a PEFT adapter."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from megarl.checkpoint.finding import checkpoints_at, newest_whole
from megarl.checkpoint.format import MODEL, TENSORS, Manifest
from megarl.checkpoint.migrations.export import upgrade_export
from megarl.config import resolved_setting
from megarl.config.schema.model import VisionConfig
from megarl.models.adapter_export import why_no_adapter, write_adapter
from megarl.models.adapters import merged_into_files
from megarl.models.export import export, in_shards, write_model
from megarl.models.files import find_model, read_model
from megarl.models.overrides import overridden
from megarl.models.reader import WeightReader
from megarl.models.sharding import saved_shape
from megarl.models.spec import ModelSpec
from megarl.models.storage import NamedTensors
from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError


def run(source: Path, target: Path, as_adapter: bool = False) -> None:
    """Write the model of a checkpoint as the run itself would have exported it at that step.

    Args:
        source: a checkpoint's folder, or a run's folder, of which the newest checkpoint is taken.
        target: a new or empty folder.
        as_adapter: write the LoRA adapters alone, for PEFT, instead of the merged model.
    """
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Remove it, or choose another folder.")
    checkpoint, manifest = newest_whole(source, checkpoints_at(source), print)
    write_checkpoint(checkpoint, manifest, target, as_adapter)
    print(f"wrote step {manifest.step} to {target}")


def write_checkpoint(
    checkpoint: Path, manifest: Manifest, target: Path, as_adapter: bool = False
) -> None:
    """Write a verified checkpoint's model, or its adapters alone, into a folder."""
    spec = _trained_model(checkpoint, manifest)
    reason = why_no_adapter(spec)
    if as_adapter and reason:
        raise UserError(f"--adapter: {reason}. Export {checkpoint} without --adapter.")
    # A checkpoint has the float32 master weights. The model that sampled was in the run's dtype.
    dtype = getattr(torch, manifest.dtype)
    masters = read_tensors(checkpoint, spec, "weight")
    tensors: NamedTensors = ((name, tensor.to(dtype)) for name, tensor in masters)
    base = None if as_adapter else _open_base_model(manifest, spec)
    if base and spec.lora_rank:
        tensors = merged_into_files(spec, tensors, base, dtype)
    stop_ids = Renderer(spec).stop_ids

    def write(folder: Path, tensors: NamedTensors) -> None:
        if as_adapter:
            write_adapter(folder, spec, resolved_setting(manifest.config, "model.path"), tensors)
        else:
            write_model(folder, spec, stop_ids, tensors, base)
            upgrade_export(folder, spec, manifest)

    export(target.resolve(), tensors, write)


def read_tensors(folder: Path, spec: ModelSpec, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a checkpoint's float32 tensors by Hugging Face name, reading a few gigabytes at a time.

    Args:
        folder: the checkpoint.
        spec: the trained model, which says what tensors there are.
        kind: "weight" for the master weights, or "exp_avg" or "exp_avg_sq" for Adam's moments.
    """
    empty = ((name, torch.empty(shape)) for name, shape in spec.tensor_shapes().items())
    for tensors in in_shards(empty):
        wanted = {
            f"{kind}/{name}": tensor.view(saved_shape(name, tuple(tensor.shape)))
            for name, tensor in tensors.items()
        }
        dcp.load(wanted, storage_reader=dcp.FileSystemReader(folder / TENSORS), no_dist=True)
        yield from tensors.items()


def _trained_model(checkpoint: Path, manifest: Manifest) -> ModelSpec:
    """Describe the model in a checkpoint, with the vision tower or the adapters that it trained."""
    settings = manifest.config
    spec = read_model(checkpoint / MODEL, settings.get("model.implementation", "auto"))
    if settings.get("model.lora.rank"):
        spec = spec.with_adapters(settings["model.lora.rank"], settings["model.lora.alpha"])
        return replace(spec, lora_experts=settings.get("model.lora.experts", False))
    if settings.get("model.vision.train"):
        return spec.with_tower(VisionConfig())
    return spec


def _open_base_model(manifest: Manifest, spec: ModelSpec) -> WeightReader | None:
    """Open the base model's files, if the export may need frozen tensors from them."""
    if not (spec.lora_rank or spec.fixed_shapes() or spec.family.may_carry(spec.hf_config)):
        return None
    path = resolved_setting(manifest.config, "model.path")
    overrides = resolved_setting(manifest.config, "model.overrides", {})
    with tempfile.TemporaryDirectory() as folder:  # the reader keeps its files open
        published = find_model(path, implementation=spec.implementation)
        base = overridden(published, overrides, Path(folder))
        reader = WeightReader(replace(base, tower=spec.tower))
    if reader.fingerprint() != manifest.model:
        raise UserError(f"{path} is no longer the model that this checkpoint was trained from")
    return reader
