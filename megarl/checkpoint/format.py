"""Defines what a checkpoint folder holds, and reads it without running code from it.

docs/checkpoints.md describes the format. A change that older readers would misread raises FORMAT,
and adds a step to migrations/manifest.py.
"""

import json
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megarl.checkpoint import checksums
from megarl.checkpoint.migrations.manifest import upgraded
from megarl.types import CarriedGroup, StreamState, TaskProgress
from megarl.utils.errors import UserError

FORMAT = 3
MANIFEST = "manifest.json"
TENSORS = "tensors"
MODEL = "model"
POOL = "pool"
_TENSOR_INDEX = f"{TENSORS}/.metadata"


class Damaged(UserError):
    """A checkpoint's files are missing, cut short, or differ from their checksums."""


@dataclass
class Manifest:
    """A checkpoint's manifest.json holds all of its state except tensors and partial episodes."""

    step: int
    adam_steps: int
    skipped_in_a_row: int
    dtype: str
    model: str  # fingerprints
    data: str
    config: dict[str, Any]
    metrics: dict[str, float]  # this step's line, in case the job dies before it is written
    pool: StreamState
    critic: dict[str, int] | None = None  # its own adam_steps and skipped_in_a_row
    files: dict[str, int] = field(default_factory=dict)  # sizes in bytes
    format: int = FORMAT  # in which it was written
    checksums: dict[str, str] = field(default_factory=dict)  # of the files
    columns: dict[str, int] | None = None  # fingerprints of the data's further columns
    adapter: str | None = None  # a fingerprint of the adapter that the run began with
    policy: dict[str, int] = field(default_factory=dict)  # `Policy.counters`
    # `Run.state`: one for all ranks, or if theirs differed one for each.
    states: list[dict[str, Any]] = field(default_factory=lambda: [{}])


def file_names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write a checkpoint's manifest.json, with the size and checksum of each of its files."""
    for name in file_names(folder):
        manifest.files[name] = (folder / name).stat().st_size
        if name not in manifest.checksums:
            manifest.checksums[name] = checksums.of_file(folder / name)
    raw = json.loads(json.dumps(asdict(manifest)))  # as a reader will see it
    (folder / MANIFEST).write_text(json.dumps(raw | {"checksum": _own_checksum(raw)}, indent=1))


def damage(folder: Path, manifest: Manifest, rank: int = 0, ranks: int = 1) -> str | None:
    """Verify this rank's share of a checkpoint's files, and describe the first bad checksum."""
    for name in checksums.share(manifest.checksums, rank, ranks):
        if checksums.of_file(folder / name) != manifest.checksums[name]:
            return f"{folder} is damaged: {name} does not match its checksum"
    return None


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest, and check its files' sizes but not yet their checksums."""
    try:
        manifest = _parse(folder, json.loads((folder / MANIFEST).read_bytes()))
        for name, size in manifest.files.items():
            found = (folder / name).stat().st_size
            if found != size:
                raise Damaged(f"{folder} is damaged: {name} has {found} bytes instead of {size}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{folder} is not a whole checkpoint: {error}") from None
    _check_tensor_index(folder, manifest)
    return manifest


def read_whole(folder: Path) -> Manifest:
    """Return a checkpoint's manifest, after checking every byte of its files."""
    manifest = read_manifest(folder)
    problem = damage(folder, manifest)
    if problem:
        raise Damaged(problem)
    return manifest


def _own_checksum(raw: dict[str, Any]) -> str:
    return checksums.of_text(json.dumps(raw))


def _parse(folder: Path, raw: dict[str, Any]) -> Manifest:
    # Every format after the first has this checksum, so a damaged number cannot pass for a new one.
    checksum = raw.pop("checksum", None)
    if (checksum is not None or raw["format"] != 1) and checksum != _own_checksum(raw):
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not match its checksum")
    if raw["format"] > FORMAT:
        raise UserError(
            f"{folder} has checkpoint format {raw['format']}, and this megarl reads up to "
            f"{FORMAT}. Upgrade megarl."
        )
    raw = upgraded(raw)
    pool = raw["pool"] | {
        "tasks": [TaskProgress(**task) for task in raw["pool"]["tasks"]],
        "groups": [CarriedGroup(**group) for group in raw["pool"]["groups"]],
    }
    raw["pool"] = StreamState(**pool)
    return Manifest(**raw)


def _check_tensor_index(folder: Path, manifest: Manifest) -> None:
    """Read a distributed checkpoint's metadata with a restricted unpickler, before torch does."""
    expected = manifest.checksums.get(_TENSOR_INDEX)
    if expected and checksums.of_file(folder / _TENSOR_INDEX) != expected:
        raise Damaged(f"{folder} is damaged: {_TENSOR_INDEX} does not match its checksum")
    with (folder / _TENSOR_INDEX).open("rb") as index:
        try:
            _IndexReader(index).load()
        except Exception as error:  # a damaged pickle may raise anything
            raise Damaged(f"{folder} is damaged: its tensor index {error}") from None


class _IndexReader(pickle.Unpickler):
    """An unpickler that admits only torch's own record types, and so runs no foreign code."""

    _PLAIN = frozenset(
        {
            "torch.Size",
            "torch.float32",
            "torch.serialization._get_layout",
            "pathlib.PosixPath",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            *(
                f"torch.distributed.checkpoint.metadata.{name}"
                for name in (
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "ChunkStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._PLAIN:
            raise pickle.UnpicklingError(f"names {module}.{name}, which has no place there")
        return super().find_class(module, name)
