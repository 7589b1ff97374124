"""Applies `model.overrides`, which changes entries of a model's config.json.

The changed model is a temporary folder with the new config and links to the model's other files.
transformers, vLLM, checkpoints and the export thus all read the same config, and none has to know.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.models.files import read_model
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

_SOURCE_LINK = ".source"
_OLD_ROPE_KEYS = ("rope_scaling", "rope_theta")  # transformers 5 has them in `rope_parameters`


def overridden(spec: ModelSpec, overrides: Mapping[str, Any], folder: Path) -> ModelSpec:
    """Return a model like the given one, but with some entries of its config changed.

    Args:
        spec: the model as it is published.
        overrides: the new values by name. A section is merged into the old one.
        folder: an empty folder for the changed model, which must exist as long as that is used.
    """
    config = json.loads((spec.folder / "config.json").read_bytes())
    for name, value in overrides.items():
        _override(spec, config, name, value)
    for file in spec.folder.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    (folder / _SOURCE_LINK).symlink_to(spec.folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    try:
        return read_model(folder, spec.implementation)
    except UserError as error:
        problem = str(error).removeprefix("model.path: ").replace(f"{folder}/", "the changed ")
        raise UserError(f"model.overrides: {problem}") from None


def source_of(spec: ModelSpec) -> Path:
    """Return the original folder of a model's weights, even if `model.overrides` made a copy."""
    link = spec.folder / _SOURCE_LINK
    return link.readlink() if link.is_symlink() else spec.folder


def _override(spec: ModelSpec, config: dict[str, Any], name: str, value: Any) -> None:
    """Set one entry of a parsed config.json, in the section and the spelling that the file uses."""
    section = config
    if spec.family.text_architecture and name not in config:
        section = config.get("text_config", config)
    if not (name in section or name in _OLD_ROPE_KEYS or hasattr(spec.hf_config, name)):
        raise UserError(f"model.overrides.{name}: the model's config has no such entry")
    if name in _OLD_ROPE_KEYS and section.get("rope_parameters"):
        rope = dict(value) if isinstance(value, dict) else {name: value}
        if "type" in rope:
            rope["rope_type"] = rope.pop("type")
        name = "rope_parameters"
        value = rope
    section[name] = _merged(section.get(name), value)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}
