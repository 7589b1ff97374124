"""Defines the annotations with which a key states its range, its scope and what it depends on.

A key's type and range are pydantic's, as in `PositiveInt` or `Annotated[float, Field(gt=1)]`.
The markers of this file stand beside them:

    max_age: Annotated[NonNegativeInt, WITH_PARTIAL_ROLLOUT] = 2
"""

import enum
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from megarl.utils.user_code import GIVEN_OBJECT

if TYPE_CHECKING:
    from megarl.config.schema import Config

Share = Annotated[float, Field(ge=0, le=1)]


class Mark(enum.Enum):
    """A marker annotates a config key, or a whole section, to say how the key is treated."""

    PER_TASK = "a task may override the key"
    PER_RUN = "no task may override the key, although its section is PER_TASK"
    VERBATIM = "the value is text for the model: an argument is not parsed as YAML or interpolated"
    PUBLIC = "the value is no secret, and is stored as it is even if it came from the environment"


PER_TASK = Mark.PER_TASK
PER_RUN = Mark.PER_RUN
VERBATIM = Mark.VERBATIM
PUBLIC = Mark.PUBLIC


@dataclass(frozen=True)
class Condition:
    """Annotates a config key that has an effect only if other keys meet a condition.

    A user who changes the key although the condition is not met gets a note.

    Args:
        needed: completes the note "KEY has no effect without ...".
        is_met: gets the config of one task.
        refusal: if given, the run is refused with "KEY " and this text, in place of the note.
    """

    needed: str
    is_met: Callable[["Config"], object]
    refusal: str | None = None


@dataclass(frozen=True, eq=False)
class UserCode:
    """Annotates a config key whose value names functions, as FILE.py:NAME or by built-in name."""

    built_in: Collection[str] = ()

    def accepts(self, name: str) -> bool:
        if name in self.built_in or name == GIVEN_OBJECT:
            return True
        return re.fullmatch(r".+\.py:.+", name) is not None


def one_of(names: Collection[str]) -> AfterValidator:
    """Restrict a key to the names in a table, which may grow after the key has been declared."""

    def check(value: str) -> str:
        if value not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return value

    return AfterValidator(check)


WITH_VALIDATION = Condition("data.val_files", lambda config: config.data.val_files)
