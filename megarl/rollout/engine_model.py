"""Prepares a model's config for vLLM: not quantised, and with a vision tower only if needed."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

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

    Unless that is the model's own folder, it has no weights.
    """
    if is_as_published(spec):
        yield str(spec.folder)
        return
    shown = spec.tower.config if spec.tower else spec.hf_config
    config = json.loads(shown.to_json_string(use_diff=False))
    if not spec.tower:
        config |= spec.family.engine_settings(spec.hf_config)
    config["architectures"] = [architecture(spec)]
    for section in filter(None, (config, config.get("text_config"))):
        section["tie_word_embeddings"] = spec.tied
        for key in ("quantization_config", "auto_map"):
            section.pop(key, None)
    with tempfile.TemporaryDirectory(prefix="megarl-engine-") as folder:
        if spec.tower:  # vLLM builds the processor, and needs its files
            for file in spec.folder.iterdir():
                if file.name != "config.json" and not file.name.startswith("model"):
                    Path(folder, file.name).symlink_to(file)
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder
