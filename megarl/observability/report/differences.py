"""Finds the config keys in which the report's runs differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from megarl.observability.report.runs import Run
from megarl.observability.report.text import shortened

_LONGEST_VALUE = 1000


def differing_keys(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Return each run's value of the keys that differ, or None where its config lacks the key."""
    settings = [_settings(run.config) for run in runs]
    differences = {}
    for key in dict.fromkeys(key for own in settings for key in own):
        values = [own.get(key) for own in settings]
        if len(set(values)) > 1 and key != "trainer.output_dir":
            differences[key] = [value and shortened(value, _LONGEST_VALUE) for value in values]
    return differences


def _settings(config: str) -> dict[str, str]:
    try:
        tree = yaml.safe_load(config)
        return dict(_leaves(tree, "")) if isinstance(tree, dict) else {}
    except (yaml.YAMLError, RecursionError, ValueError, TypeError):  # the page still has its text
        return {}


def _leaves(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, ensure_ascii=False, default=str)
