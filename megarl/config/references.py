"""Resolves `${...}` references, and records which texts came from environment variables."""

import os
import re
from collections.abc import Iterator
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarl.utils.errors import UserError

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_SELF_CONTAINED = re.compile(r"\$\{oc\.(env:\w+\}|decode:)")


def escaped(value: Any) -> Any:
    """Escape each `${x}` in a value's texts, as LaTeX may have it, so that OmegaConf leaves it."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def resolved(tree: DictConfig) -> dict[str, Any]:
    """Return a tree of keys as plain dicts, with every reference replaced by its value."""
    try:
        return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        missing = re.search(r"Environment variable '(\w+)' not found", reason)
        if missing:
            reason = f"the environment variable {missing[1]} is not set. Set it, or set the key."
        raise UserError(f"{error.full_key}: {reason}") from None


def variables_in(written: Any) -> dict[str, str]:
    """Return the value of each non-empty environment variable that a tree of keys refers to."""
    names = _VARIABLE.findall(str(written))
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def env_references(
    written: Any, value: Any, variables: dict[str, str]
) -> Iterator[tuple[Any, str]]:
    """Yield each part of a config value that came from an environment variable, with its `${...}`.

    Each reference names variables alone, so it can be resolved without the other keys.

    Args:
        written: the value as the user wrote it, with its references.
        value: the same, resolved.
        variables: the environment variables that any key refers to, with their values.
    """
    if isinstance(written, str) and "${" not in written:
        return
    is_self_contained = isinstance(written, str) and "${" not in _SELF_CONTAINED.sub("", written)
    if is_self_contained and variables_in(written):
        yield value, written
    elif isinstance(value, dict | list):
        # A reference such as `${reward.kwargs}` stands for all the parts of its value.
        places: Any = value if isinstance(value, dict) else range(len(value))
        for place in places:
            part = written if isinstance(written, str) else written[place]
            yield from env_references(part, value[place], variables)
    elif isinstance(value, str) and any(text in value for text in variables.values()):
        yield value, _with_references(value, variables)


def _with_references(text: str, variables: dict[str, str]) -> str:
    names = {value: name for name, value in variables.items()}
    longest_first = sorted(names, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
    return "".join(
        f"${{oc.env:{names[part]}}}" if part in names else escaped(part) for part in parts
    )
