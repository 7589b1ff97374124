"""Loads the user's functions, named as FILE.py:NAME."""

import asyncio
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.rewards import math
from megarl.utils.errors import UserError

REWARD_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_ARGUMENTS = tuple(f"{name}s" for name in REWARD_ARGUMENTS)


def locate(key: str, reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {file}")
    return path.resolve(), name


@functools.cache  # several keys may name one file
def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"megarl_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the helpers that lie beside it
    spec.loader.exec_module(module)
    return module


def load_object(key: str, reference: str) -> Any:
    path, name = locate(key, reference)
    try:
        module = _import(path)
    except Exception as error:
        raise UserError(f"{key}: importing {path} failed: {error!r}") from None
    if not hasattr(module, name):
        raise UserError(f"{key}: {path} has no function {name}")
    return getattr(module, name)


def load_function(key: str, reference: str, keywords: Sequence[str]) -> Callable[..., Any]:
    function: Callable[..., Any] = load_object(key, reference)
    try:
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise UserError(
            f"{key}: {reference} must take the keywords {', '.join(keywords)}: {error}"
        ) from None
    return function


def load_reward(reference: str, keywords: dict[str, Any]) -> tuple[Callable[..., Any], bool]:
    """The function with its further keywords, and whether it takes lists, as a batch one does."""
    if reference == "math":
        return functools.partial(math.compute_score, **keywords), False
    key = "reward.function"
    found = load_object(key, reference)
    parameters = list(inspect.signature(found).parameters) if callable(found) else []
    takes_lists = "solution_strs" in parameters and "solution_str" not in parameters
    arguments = BATCH_ARGUMENTS if takes_lists else REWARD_ARGUMENTS
    function = load_function(key, reference, [*arguments, *keywords])
    return functools.partial(function, **keywords), takes_lists


def call(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Plain or async. One event loop serves all calls, so that a client can outlive one."""
    result = function(**arguments)
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


_event_loop = functools.cache(asyncio.new_event_loop)
