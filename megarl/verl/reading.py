"""Holds the verl config keys that a job sets, and records how each one is translated."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from megarl.utils.errors import UserError

T = TypeVar("T")
Settings = dict[str, Any]


def in_section(section: str, settings: Settings) -> Settings:
    """Put a section's name, such as `algorithm`, in front of each key."""
    return {f"{section}.{key}": value for key, value in settings.items()}


class VerlKeys:
    """Holds the verl-style config keys that the user wrote, for the translation rules to read.

    It knows which of them no rule has read, so that each key is translated, reported or refused.

    Args:
        given: each key's value, by the spelling of megarl's tables.
        written: the user's own spelling of each key, for messages.
        is_job: the run is a script of verl's and no recipe of megarl's, so verl's defaults hold.
        default_advantage: the run's `algorithm.advantage` unless a key names another.
    """

    def __init__(
        self, given: Settings, written: dict[str, str], is_job: bool, default_advantage: str
    ) -> None:
        self.values = {key: value for key, value in given.items() if value is not None}
        self.nulls = given.keys() - self.values.keys()
        self.written = written
        self.is_job = is_job
        self.default_advantage = default_advantage
        self.unread: list[str] = []  # the keys that a rule may yet read
        self.ignored: dict[str, list[str]] = {}  # by the reason
        self.refusals: list[str] = []

    def get(self, key: str, default: Any = None) -> Any:
        """Return a verl key's value, which must have the default's type, and mark it as read."""
        self.unread = [other for other in self.unread if other != key]
        value = self.values.get(key, default)
        kind = (int, float) if isinstance(default, float) else type(default)
        if default is not None and not isinstance(value, kind):
            raise UserError(f"{self.written[key]} must be a value like {default!r}, not {value!r}")
        return value

    def choose(self, key: str, options: Mapping[Any, T], default: Any = None) -> T:
        """Look up a verl key's value in `options`, and refuse a value that is not among them."""
        value = self.get(key, default)
        if value not in list(options):  # a list, since the value may be unhashable
            raise self.unsupported(key, options, value)
        return options[value]

    def unsupported(self, key: str, supported: Iterable[Any], default: Any = None) -> UserError:
        """Return the error for an unsupported value of a verl key, listing the supported ones."""
        return UserError(
            f"{self.written.get(key, key)}={self.values.get(key, default)} would change the "
            f"result, and is not supported. Supported: {', '.join(map(str, supported))}."
        )

    def require(self, key: str, default: Any, *supported: Any) -> None:
        """Record an error unless a verl key's value, or verl's default for it, is supported."""
        with self.collecting():
            if self.get(key) is None and default in supported:
                return
            self.choose(key, dict.fromkeys(supported), default)

    def ignore(self, key: str, reason: str) -> None:
        """Record that a verl key has no effect in megarl, for a note that gives the reason."""
        self.ignored.setdefault(reason, []).append(self.written.get(key, key))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """This context manager catches and records a UserError, to report all at once."""
        try:
            yield
        except UserError as error:
            self.refusals.append(str(error))
