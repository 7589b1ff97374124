"""Loads the user's functions, named as FILE.py:NAME."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.errors import UserError
from megarl.tasks import math

REWARD_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def locate(key: str, reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"{key} must be math or FILE.py:NAME, not {reference!r}")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {file}")
    return path.resolve(), name


def load_function(key: str, reference: str) -> Callable[..., Any]:
    path, name = locate(key, reference)
    spec = importlib.util.spec_from_file_location(f"megarl_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the helpers that lie beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{key}: importing {path} failed: {error!r}") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{key}: {path} has no function {name}")
    return function


def load_reward(reference: str) -> Callable[..., Any]:
    if reference == "math":
        return math.compute_score
    function = load_function("reward.function", reference)
    try:
        inspect.signature(function).bind(**dict.fromkeys(REWARD_ARGUMENTS))
    except TypeError as error:
        raise UserError(
            f"reward.function: {reference} must take the keywords "
            f"{', '.join(REWARD_ARGUMENTS)}: {error}"
        ) from None
    return function
