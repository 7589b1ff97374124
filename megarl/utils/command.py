"""Reads a user's command line into words, and finds its program. No shell is involved."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass, replace

from megarl.utils.errors import UserError

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>$`]")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_INTERPRETER = re.compile(r"python[\d.]*|node|bash|sh")
_SCRIPT = re.compile(r"[^-].*\.(py|[cm]?[jt]s|sh)")


@dataclass(frozen=True)
class Command:
    """A command is a program with its arguments, and the variables that are set in front of it."""

    words: list[str]
    variables: dict[str, str]

    @classmethod
    def read(cls, key: str, text: str) -> "Command":
        """Split a command line as a shell would, and refuse one that would need a shell.

        The messages do not quote the line, since it may hold a secret.
        """
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"{key} cannot be split into words: {str(error).lower()}") from None
        syntax = _SHELL_SYNTAX.search(_QUOTED.sub("", text))
        if syntax:
            raise UserError(
                f"{key} has a {syntax[0]} outside quotes, but no shell runs it. Quote that word, "
                "or if you want a shell, write sh -c '...'."
            )
        variables = {}
        while words and _ASSIGNMENT.match(words[0]):
            name, _, value = words.pop(0).partition("=")
            variables[name] = _with_home(value)
        if not words:
            raise UserError(f"{key} names no program. Give one, as in 'python my_agent.py'.")
        return cls([_with_home(word) for word in words], variables)

    def located(self, key: str) -> "Command":
        """Return the command with its program's absolute path, or refuse a missing file."""
        name, *arguments = self.words
        program = shutil.which(name, path=self.variables.get("PATH"))
        if program is None and os.path.isfile(name):
            raise UserError(
                f"{key}: {name} cannot be run by that name. Put its interpreter first, as in "
                f"'python {name}', or make it executable and give its path."
            )
        if program is None:
            place = "" if os.sep in name else " on the PATH"
            raise UserError(f"{key}: there is no program {name}{place}")
        script = next(iter(arguments), "")
        is_script = _INTERPRETER.fullmatch(os.path.basename(name)) and _SCRIPT.fullmatch(script)
        if is_script and not os.path.isfile(script):
            raise UserError(f"{key}: there is no file {script}")
        # Links stay as they are, since a virtual environment's python is one.
        return replace(self, words=[os.path.abspath(program), *arguments])


def _with_home(word: str) -> str:
    return os.path.expanduser(word) if word.startswith("~/") else word
