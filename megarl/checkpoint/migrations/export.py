"""Corrects the tokenizer and the image processor in exports of checkpoints of formats 1 and 2.

Those checkpoints hold a tokenizer as transformers 5 saved it, and not the source's own files. Their
image processor lacks the sizes that `model.vision` set.
"""

import json
from pathlib import Path
from typing import Any

from megarl.checkpoint.format import Manifest
from megarl.config.schema.model import VisionConfig
from megarl.models.export import write_image_sizes
from megarl.models.spec import ModelSpec


def upgrade_export(folder: Path, spec: ModelSpec, manifest: Manifest) -> None:
    """Update the tokenizer and image processor files in a model exported from an old checkpoint.

    Args:
        folder: the export.
        spec: the model that the checkpoint describes.
        manifest: the checkpoint's. From format 3 on there is nothing to do.
    """
    if manifest.format > 2:
        return
    _respell_tokenizer_config(folder / "tokenizer_config.json")
    keys = spec.family.tower.keys if spec.family.tower else ()
    sizes: dict[str, Any] = {key: manifest.config.get(f"model.vision.{key}") for key in keys}
    if any(size is not None for size in sizes.values()):
        tower = spec.with_tower(VisionConfig(**sizes)).tower
        assert tower is not None
        write_image_sizes(folder, tower)


def _respell_tokenizer_config(file: Path) -> None:
    """Rewrite a tokenizer_config.json with the names that transformers 4 and 5 both read."""
    settings = json.loads(file.read_bytes())
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    file.write_text(json.dumps(settings, indent=2))
