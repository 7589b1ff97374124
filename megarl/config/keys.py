"""Lists the keys that the schema declares, and converts a value to its key's type with pydantic."""

import dataclasses
import functools
import operator
import os
import typing
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic_core import ErrorDetails

from megarl.config.schema import Config, TaskConfig
from megarl.config.schema.fields import PER_RUN, PER_TASK, UserCode
from megarl.utils.errors import UserError

T = TypeVar("T")

_PYDANTIC = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_EXPECTED = {  # completes "KEY must be ...", by the type of pydantic's error
    "greater_than_equal": "at least {ge:.10g}",
    "greater_than": "above {gt:.10g}",
    "less_than_equal": "at most {le:.10g}",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_parsing": "a valid number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "names with values",
    "value_error": "{error}",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Key:
    """Describes one config key: its type, and the annotations on it or on its section."""

    kind: Any
    markers: tuple[Any, ...]

    def marked(self, marker_type: type[T]) -> list[T]:
        return [marker for marker in self.markers if isinstance(marker, marker_type)]

    @property
    def is_per_task(self) -> bool:
        return PER_TASK in self.markers and PER_RUN not in self.markers

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.kind) is list

    @property
    def is_mapping(self) -> bool:
        """Tell whether a config key holds a dict with arbitrary names, as `reward.kwargs` does."""
        return typing.get_origin(self.kind) is dict

    @property
    def is_text(self) -> bool:
        """Tell whether a config key takes free text or a list of texts, such as paths or names."""
        return str in (self.kind, *typing.get_args(self.kind)) and not self.is_mapping

    @property
    def is_closed(self) -> bool:
        """Tell whether a config key takes only numbers, a boolean, or one of some fixed names."""
        return bool(self.marked(pydantic.AfterValidator)) or not (self.is_text or self.is_mapping)

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        annotation: Any = Annotated[self.kind, pydantic.Field(), *self.markers]
        return pydantic.TypeAdapter(annotation, config=_PYDANTIC)

    def converted(self, name: str, value: Any) -> Any:
        """Return a value in the key's own type, or raise a UserError that calls the key `name`.

        A path counts as text, and a single entry as a list of one.
        """
        value = _with_paths_as_text(value)
        if self.is_list and not isinstance(value, list):
            value = [] if value is None or value == "" else [value]
        if self.is_mapping and value is None:
            value = {}
        if bool not in (self.kind, *typing.get_args(self.kind)):
            value = _with_booleans_as_text(value)  # pydantic would take true for the number 1
        try:
            converted = self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            # A union has one error for each of its types.
            expected = " or ".join(dict.fromkeys(map(_expected, error.errors())))
            raise UserError(f"{name} must be {expected}, not {value!r}") from None
        for code in self.marked(UserCode):
            for function in function_names(converted):
                if not code.accepts(function):
                    choices = filter(None, [", ".join(code.built_in), "FILE.py:NAME"])
                    raise UserError(f"{name} must be {' or '.join(choices)}, not {function!r}")
        return converted


def function_names(value: str | list[str] | None) -> list[str]:
    """Return the names in the value of a key that takes none, one or several functions."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _with_paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_paths_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_booleans_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_booleans_as_text(item) for item in value]
    return str(value).lower() if isinstance(value, bool) else value


def _expected(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    if error["type"] == "literal_error":
        choices = context["expected"].replace("'", "").replace(" or ", ", ")
        return f"one of {choices}" if "," in choices else str(choices)
    if error["type"] == "greater_than" and isinstance(context["gt"], int):
        return f"at least {context['gt'] + 1}"
    if error["type"] in _EXPECTED:
        expected = _EXPECTED[error["type"]].format(**context)
    else:
        expected = error["msg"].removeprefix("Input should be ")
    is_entry = any(isinstance(place, int) for place in error["loc"])
    return f"a list in which each entry is {expected}" if is_entry else expected


def _declared(section: Any, prefix: str, outer: tuple[Any, ...]) -> Iterator[tuple[str, Key]]:
    for field in dataclasses.fields(section):
        kind: Any = field.type
        markers = outer
        if typing.get_origin(kind) is Annotated:
            markers += kind.__metadata__
            kind = kind.__origin__
        if dataclasses.is_dataclass(kind):
            yield from _declared(kind, f"{prefix}{field.name}.", markers)
        elif prefix:
            yield prefix + field.name, Key(kind, markers)


# The run's own keys, by their dotted names, in the order of the schema.
FIELDS = dict(_declared(Config, "", ()))
TASK_WEIGHT = Key(TaskConfig.__annotations__["weight"], ())


def flatten(config: Config) -> dict[str, Any]:
    """Return the value of each of the run's own keys by its dotted name, secrets included."""
    return {key: operator.attrgetter(key)(config) for key in FIELDS}


def assign(config: Config, key: str, value: Any) -> None:
    section, _, name = key.rpartition(".")
    setattr(operator.attrgetter(section)(config), name, value)


def split_task_key(key: str) -> tuple[str | None, str]:
    """Split `tasks.NAME.KEY` into the task's name and KEY. A key of the run has the name None."""
    if not key.startswith("tasks."):
        return None, key
    name, _, inner = key.removeprefix("tasks.").partition(".")
    return name, inner


def find_key(key: str) -> Key | None:
    """Look up how a key of the run or of a task is declared. Return None if it is not."""
    task, inner = split_task_key(key)
    if task is not None and inner == "weight":
        return TASK_WEIGHT
    return FIELDS.get(inner)


def mapping_of(key: str) -> str | None:
    """Return the dict-valued key, such as `reward.kwargs`, that holds a dotted name, if any."""
    _, inner = split_task_key(key)
    for name, declared in FIELDS.items():
        if declared.is_mapping and inner.startswith(f"{name}."):
            return key.removesuffix(inner) + name
    return None
