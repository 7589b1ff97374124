"""Loads a user's function, whether a config key names it as FILE.py:NAME or a script passes it."""

import asyncio
import functools
import importlib.util
import inspect
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.utils.errors import UserError

GIVEN_OBJECT = "<given to megarl.train>"  # stands in the config for a function or for rows
Reference = str | bytes  # FILE.py:NAME, or a pickled object


def pickled(key: str, function: Any) -> bytes:
    """Pickle a user's function for a worker process, be it a lambda or a notebook's function."""
    import cloudpickle

    if key.endswith("reward.function") and isinstance(function, list | tuple):
        is_valid = all(callable(entry) or isinstance(entry, str) for entry in function)
    else:
        is_valid = callable(function)
    if not is_valid:
        raise UserError(f"{key} must be a function, not {function!r:.60}")
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise UserError(
            f"{key} runs in a worker process, but cannot be sent there: {error}. Create locks, "
            "connections and open files inside the function."
        ) from None


def locate(key: str, reference: str) -> tuple[Path, str]:
    """Split FILE.py:NAME into the file's path and the name, and refuse a file that is missing."""
    if reference == GIVEN_OBJECT:
        raise UserError(f"{key} was an argument of megarl.train. Pass it again, or set the key.")
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{key}: there is no file {file}")
    return path.resolve(), name


@functools.cache  # several keys may name one file
def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"megarl_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))  # for the helpers that lie beside it
    spec.loader.exec_module(module)
    return module


def load_object(key: str, reference: Reference) -> Any:
    """Import the object that FILE.py:NAME names, or unpickle one that a script has given."""
    if isinstance(reference, bytes):
        try:
            return pickle.loads(reference)
        except Exception as error:
            raise UserError(f"{key}: a worker process cannot load it: {error!r}") from None
    path, name = locate(key, reference)
    try:
        module = _import(path)
    except Exception as error:
        raise UserError(f"{key}: importing {path} failed: {error!r}") from None
    if not hasattr(module, name):
        raise UserError(f"{key}: {path} has no function {name}")
    return getattr(module, name)


def load_function(key: str, reference: Reference, keywords: Sequence[str]) -> Callable[..., Any]:
    """Load a user's function, and refuse it if it does not accept the given keyword arguments."""
    name = reference if isinstance(reference, str) else "the function"
    return taking(key, name, load_object(key, reference), keywords)


def taking(
    key: str, name: str, function: Callable[..., Any], keywords: Sequence[str]
) -> Callable[..., Any]:
    """Return a user's function, or refuse it if it does not accept the given keyword arguments."""
    try:
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise UserError(
            f"{key}: {name} must take the keywords {', '.join(keywords)}: {error}"
        ) from None
    return function


def call(function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Call a plain or async function. All calls share one event loop, so they can share clients."""
    result = function(**arguments)
    return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert a user function's result now, or return a coroutine that awaits and converts it."""

    async def later() -> Any:
        return convert(await result)

    return later() if inspect.isawaitable(result) else convert(result)


def all_of(results: list[Any]) -> Any:
    """Return a list of results as it is, or a coroutine that gives it if some must be awaited."""

    async def awaited(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def later() -> list[Any]:
        return await asyncio.gather(*map(awaited, results))

    return later() if any(map(inspect.isawaitable, results)) else results


event_loop = functools.cache(asyncio.new_event_loop)  # the one loop of a worker process
