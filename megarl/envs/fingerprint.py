"""A resumed run compares digests of a user's class, agent or program, to notice an edit.

Their rewards cannot be computed again from an episode's tokens, so a group that was begun under
other code has to start again.
"""

import functools
import hashlib
import os
import re
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

from megarl.utils.command import Command
from megarl.utils.secrets import masked

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_SOURCE = re.compile(r".+\.(py|[cm]?[jt]s|sh|rb|pl|lua|jl|R|jar|ya?ml|toml)")


def code_fingerprint(code: Any) -> str:
    """Return a digest of a loaded class or function and of the user's modules that are imported.

    It is the same in every process that loads the same code, wherever the files lie.
    """
    digest = hashlib.blake2b(digest_size=12)
    for _, module in sorted(sys.modules.items(), key=lambda entry: entry[0]):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and _is_users(Path(file)):
            digest.update(Path(file).read_bytes())
    digest.update(_described(code, {}).encode())
    return digest.hexdigest()


def command_fingerprint(command: Command) -> str:
    """Return a digest of a located command, its program and the source files that it names.

    It does not depend on where those files lie, or on the command's secrets.
    """
    program, *arguments = command.words
    settings = [f"{name}={value}" for name, value in command.variables.items()]
    files = [Path(program)]
    line = ""
    for word in settings + arguments:
        # The word after `sh -c` may name several files, but a path may have blanks too.
        for part in [word] if os.path.isfile(word) else re.split(r"([\s=])", word):
            named = _source_files(part)
            files += named
            line += named[0].name if named else part
        line += " "

    digest = hashlib.blake2b(ascii(masked(line)).encode(), digest_size=12)
    for file in files:  # the list grows meanwhile
        content = file.read_bytes() if os.access(file, os.R_OK) else b""
        digest.update(content)
        if _SOURCE.fullmatch(file.name):
            mentioned = _mentioned_beside(file, line + content.decode(errors="replace"))
            files += [other for other in mentioned if other not in files]
    return digest.hexdigest()


def _source_files(word: str) -> list[Path]:
    """List the source files that a word names, as a path or as a module after `python -m`."""
    module = word.replace(".", os.sep)
    names = (word, f"{module}.py", f"{module}{os.sep}__main__.py")
    return [Path(name) for name in names if _SOURCE.fullmatch(name) and os.path.isfile(name)]


def _mentioned_beside(file: Path, text: str) -> list[Path]:
    """List the source files in a script's folder whose names a text has, as an import would."""
    words = set(re.findall(r"[\w-]+", text))
    others = (other for other in sorted(file.parent.glob("*")) if other.stem in words)
    return [other for other in others if _SOURCE.fullmatch(other.name) and other.is_file()]


def _is_users(file: Path) -> bool:
    if file.suffix != ".py" or _LIBRARY_FOLDERS & set(file.parts):
        return False
    ours = (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
    return not any(file.is_relative_to(folder) for folder in ours) and file.is_file()


def _described(value: Any, seen: dict[int, Any]) -> str:
    """Serialize a user's function or class reproducibly for hashing, down to its bytecode.

    What a script passes to `megarl.train` arrives pickled, with no file that could be read.
    """
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value)
    if isinstance(value, set | frozenset):
        return str(sorted(_described(item, {}) for item in value))
    if id(value) in seen:
        return "..."
    seen[id(value)] = value  # the reference keeps its id from being used again
    parts = (_described(part, seen) for part in _parts(value))
    return f"{type(value).__name__}({','.join(parts)})"


def _parts(value: Any) -> list[Any]:
    """List the components that decide an object's behaviour, such as its bytecode, for hashing."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, type | types.FunctionType) and _is_importable(value):
        return [value.__qualname__]
    if isinstance(value, types.FunctionType):
        captured = [
            cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()
        ]
        names = sorted(_names_in(value.__code__) & value.__globals__.keys())
        used = [value.__globals__[name] for name in names]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, captured, used]
    if isinstance(value, type):
        return [value.__bases__, sorted(vars(value).items(), key=lambda entry: entry[0])]
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return [type(value), getattr(value, "__dict__", None)]


def _is_importable(value: Any) -> bool:
    """Tell whether a class or function comes from a module's file, and not from a script."""
    module = sys.modules.get(value.__module__)
    outermost = value.__qualname__.partition(".")[0]
    is_nested = "<locals>" in value.__qualname__
    is_builtin = value.__module__ == "builtins"
    return is_builtin or (
        value.__module__ != "__main__" and hasattr(module, outermost) and not is_nested
    )


def _names_in(code: types.CodeType) -> set[str]:
    """Collect the names that a function's code looks up, with those of its inner functions."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))
