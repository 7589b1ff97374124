"""Describes what a task needs from each row of its data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Form = Literal["prompts", "demonstrations", "preferences", "columns"]


@dataclass(frozen=True)
class Reading:
    """Says how a task's rows must be read for its algorithm, reward and environment.

    Attributes:
        form: what a row holds: a prompt, a conversation with its answers, a chosen and a rejected
            answer, or any columns, from which an environment or an agent writes the prompt.
        needs_label: a row without a label is refused.
        why_unfit: given if the math reward reads the labels. It says what a label is if no answer
            could match it, and such rows are left out and counted.
        named_columns: the columns that the user's reward names, as parameters or in its code.
            One that it may take from `extra_info` is written `extra_info.NAME`.
        passes_columns: the user's code is handed every column.
        default_source: the `data_source` of rows that name none. Unset: their file's name.
        keeps_doubtful: rows that would lose a column, or whose label is ambiguous, are read all the
            same and noted in `Rows.doubts`. This is for a stored run that began with such rows.
    """

    form: Form
    needs_label: bool = False
    why_unfit: Callable[[Any], str | None] | None = None
    named_columns: frozenset[str] = frozenset()
    passes_columns: bool = False
    default_source: str | None = None
    keeps_doubtful: bool = False

    @property
    def has_answers(self) -> bool:
        """Return whether the rows hold the answers to train on, so that none are sampled."""
        return self.form in ("demonstrations", "preferences")
