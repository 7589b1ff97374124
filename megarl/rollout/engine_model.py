"""Prepares a model's config for vLLM: not quantised, and with a vision tower only if needed."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from megarl.distributed import device
from megarl.models.overrides import source_of
from megarl.models.spec import ModelSpec


def is_as_published(spec: ModelSpec) -> bool:
    """Say whether vLLM can start from the model's own folder, with its config.json unchanged."""
    family = spec.family
    return not (
        family.text_architecture or spec.quantization or family.engine_settings(spec.hf_config)
    )


def architecture(spec: ModelSpec) -> str:
    """Return the name of vLLM's model class, which is the text-only one if no images are read."""
    family = spec.family
    if family.text_architecture and not spec.tower:
        return family.text_architecture
    return family.architecture


@contextlib.contextmanager
def config_folder(spec: ModelSpec) -> Iterator[str]:
    """This context manager yields the model folder that vLLM starts from.

    It has the weights only if the model `is_as_published`. vLLM's compile cache has the folder's
    path in its key, so on a GPU the same contents get the same path in every launch.
    """
    source = source_of(spec)
    files = sorted(file for file in source.iterdir() if file.name != "config.json")
    if not is_as_published(spec):
        config = _config_for_engine(spec)
        # With a tower vLLM builds the processor, and needs its files.
        files = [file for file in files if spec.tower and not file.name.startswith("model")]
    elif source != spec.folder:  # `model.overrides` has made a temporary folder
        config = (spec.folder / "config.json").read_text()
    else:
        yield str(spec.folder)
        return
    lasting = _lasting_folder(config, files) if device.is_gpu() else None
    if lasting:
        yield str(lasting)
        return
    with tempfile.TemporaryDirectory(prefix="megarl-engine-") as folder:
        _fill(Path(folder), config, files)
        yield folder


def _config_for_engine(spec: ModelSpec) -> str:
    shown = spec.tower.config if spec.tower else spec.hf_config
    config = json.loads(shown.to_json_string(use_diff=False))
    if not spec.tower:
        config |= spec.family.engine_settings(spec.hf_config)
    config["architectures"] = [architecture(spec)]
    for section in filter(None, (config, config.get("text_config"))):
        section["tie_word_embeddings"] = spec.tied
        for key in ("quantization_config", "auto_map", "_name_or_path"):
            section.pop(key, None)
    return json.dumps(config)


def _lasting_folder(config: str, files: list[Path]) -> Path | None:
    """Return a folder that is named after its contents, or None if it cannot be written.

    It lies beside vLLM's compile cache, which is the user's own, unlike a name under /tmp. It
    appears whole or not at all, since several jobs may make it at once.
    """
    parent = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm"), "megarl_configs").expanduser()
    contents = json.dumps([config, *map(str, files)])
    folder = parent / hashlib.sha256(contents.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):  # also if another process has been faster
        if not folder.exists():
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                _fill(draft, config, files)
                draft.rename(folder)
    # A scratch disk's cleaner may have removed some of it.
    names = ["config.json", *(file.name for file in files)]
    return folder if all(os.path.lexists(folder / name) for name in names) else None


def _fill(folder: Path, config: str, files: list[Path]) -> None:
    """Write a config.json into an empty folder, beside links to other files."""
    (folder / "config.json").write_text(config)
    for file in files:
        (folder / file.name).symlink_to(file)
