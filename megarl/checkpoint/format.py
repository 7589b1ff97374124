"""What a checkpoint folder holds, and how it is read without running code from it.

docs/checkpoints.md describes the format. A change that old readers would misread raises FORMAT,
and `read_manifest` must go on reading all earlier ones.
"""

import json
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megarl.types import CarriedGroup, StreamState
from megarl.utils.errors import UserError

FORMAT = 1
MANIFEST, TENSORS, MODEL, POOL = "manifest.json", "tensors", "model", "pool"


class Damaged(UserError):
    """The checkpoint is not whole."""


@dataclass
class Manifest:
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
    format: int = FORMAT


def write_manifest(folder: Path, manifest: Manifest) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest.files = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=1))


def read_manifest(folder: Path) -> Manifest:
    try:
        raw = json.loads((folder / MANIFEST).read_bytes())
        if raw["format"] > FORMAT:
            raise UserError(
                f"{folder} has checkpoint format {raw['format']}, and this megarl reads up to "
                f"{FORMAT}. Upgrade megarl."
            )
        groups = [CarriedGroup(**group) for group in raw["pool"]["groups"]]
        manifest = Manifest(**raw | {"pool": StreamState(**raw["pool"] | {"groups": groups})})
        for name, size in manifest.files.items():
            if (found := (folder / name).stat().st_size) != size:
                raise Damaged(f"{folder} is damaged: {name} has {found} bytes instead of {size}")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{folder} is not a whole checkpoint: {error}") from None
    with (folder / TENSORS / ".metadata").open("rb") as index:
        try:
            _IndexReader(index).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise Damaged(f"{folder} is damaged: its tensor index {error}") from None
    return manifest


class _IndexReader(pickle.Unpickler):
    """torch unpickles the index of the tensors blindly, so it has to pass here first."""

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
