"""Holds the keys of verl's that a job names, and records what becomes of each."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from megarl.utils.errors import UserError

T = TypeVar("T")
Settings = dict[str, Any]


class Theirs:
    """`given` has each key in the table's spelling, and `written` the user's for it."""

    def __init__(self, given: Settings, written: dict[str, str]) -> None:
        self.values = {key: value for key, value in given.items() if value is not None}
        self.nulls, self.written = given.keys() - self.values.keys(), written
        self.is_job = False  # the whole command line is verl's, so its defaults hold
        self.unread: list[str] = []  # keys that a rule may yet read
        self.ignored: dict[str, list[str]] = {}  # by the reason
        self.refusals: list[str] = []

    def get(self, key: str, default: Any = None) -> Any:
        """A value of the default's kind."""
        self.unread = [other for other in self.unread if other != key]
        value = self.values.get(key, default)
        kind = (int, float) if isinstance(default, float) else type(default)
        if default is not None and not isinstance(value, kind):
            raise UserError(f"{self.written[key]} must be a value like {default!r}, not {value!r}")
        return value

    def choose(self, key: str, options: Mapping[Any, T], default: Any) -> T:
        if (value := self.get(key, default)) not in list(options):
            raise self.refuse(key, options, value)
        return options[value]

    def refuse(self, key: str, supported: Iterable[Any], default: Any = None) -> UserError:
        return UserError(
            f"{self.written.get(key, key)}={self.values.get(key, default)} would change the "
            f"result, and is not supported. Supported: {', '.join(map(str, supported))}."
        )

    def require(self, key: str, default: Any, *supported: Any) -> None:
        """A refusal here lets the rule go on, so that its others are found too."""
        with self.collecting():
            if self.get(key) is None and default in supported:
                return
            self.choose(key, dict.fromkeys(supported), default)

    def ignore(self, key: str, reason: str) -> None:
        self.ignored.setdefault(reason, []).append(self.written.get(key, key))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.refusals.append(str(error))
