"""Reads the entries of a model's config.json that mean the same in every family."""

import json
from pathlib import Path
from typing import Any

from megarl.utils.errors import UserError


def parsed_config(file: Path) -> dict[str, Any]:
    """Return the contents of a model's config.json."""
    try:
        raw = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"model.path: cannot read {file}: {error}") from None
    if not isinstance(raw, dict):
        raise UserError(f"model.path: {file} is not a JSON object")
    return raw


def stretched_context(hf: Any, declared: int) -> int:
    """Return the longest sequence of a model, which YaRN may stretch past the declared one."""
    rope = getattr(hf, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn" or declared != hf.max_position_embeddings:
        return declared
    original = rope.get("original_max_position_embeddings", declared)
    return max(declared, int(original * (rope.get("factor") or 1)))


def check_quantization(raw: dict[str, Any], file: Path) -> None:
    """Refuse a config.json whose files are quantised in a way that cannot be undone on loading."""
    quantization = raw.get("quantization_config")
    if not quantization:
        return
    settings = quantization if isinstance(quantization, dict) else {}
    method = settings.get("quant_method")
    if method not in ("fp8", "mxfp4") and settings.get("format") != "float-quantized":
        raise UserError(
            f"{file}: quantization_config={method or quantization!r} is not supported. "
            "Supported: FP8 and MXFP4."
        )
