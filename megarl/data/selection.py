"""Decides which rows a task uses, and tells the user about the others."""

import numpy as np

from megarl.config.schema.data import TRUNCATIONS
from megarl.data.store import Rows
from megarl.data.tokens import UNCOUNTED
from megarl.renderers.pictures import sources_in
from megarl.utils.errors import UserError


def usable_numbers(rows: Rows) -> np.ndarray:
    """Return the indices of the data rows that were not skipped while they were read."""
    is_usable = np.ones(len(rows), bool)
    for numbers in rows.left_out.values():
        is_usable[numbers] = False
    return np.flatnonzero(is_usable)


def without_skipped(rows: Rows, numbers: np.ndarray) -> np.ndarray:
    """Return those of some rows' numbers that `data.skip_rows` does not name."""
    return numbers[~np.isin(numbers, list(rows.skipped))]


def skip(key: str, rows: Rows, numbers: list[int]) -> None:
    """Mark the rows that `data.skip_rows` names, and refuse a number that no row has."""
    if numbers and max(numbers) >= len(rows):
        raise UserError(
            f"{skipping_key(key)}: there is no row {max(numbers)}. The rows of {key} have the "
            f"numbers 0 to {len(rows) - 1}."
        )
    rows.skipped = frozenset(numbers)


def skipping_key(key: str) -> str:
    """Return the `data.skip_rows` key that belongs to a run's or a task's `data.train_files`."""
    return key.removesuffix("train_files") + "skip_rows"


def require_some(key: str, rows: Rows, numbers: np.ndarray) -> None:
    """Refuse a `data.skip_rows` that names every one of these rows."""
    if not len(without_skipped(rows, numbers)):
        raise UserError(f"{skipping_key(key)} leaves no row of {key}. Name fewer.")


def remarks_on(key: str, rows: Rows) -> list[str]:
    """Return a message for each reason why rows were left out, and the notes made while reading."""
    remarks = [
        f"{key}: left out {len(numbers)} of {len(rows)} rows {reason}. The first is "
        f"{rows[numbers[0]].where}."
        for reason, numbers in rows.left_out.items()
    ]
    if rows.skipped:
        first = min(rows.skipped)
        remarks.append(
            f"{key}: left out {len(rows.skipped)} of {len(rows)} rows that {skipping_key(key)} "
            f"names. Its numbers count from 0, so {first} is {rows[first].where}."
        )
    notes = list(rows.notes.values())
    if rows.unread:
        notes.append(f"nothing reads the columns {', '.join(map(str, rows.unread)):.300}")
    return remarks + [f"note: {key}: {note}" for note in notes]


def sizes_of_entries(rows: Rows, kept: np.ndarray) -> list[int]:
    """Count how many of the rows in use come from each entry in the list of data files."""
    return [int(size) for size in np.diff(np.searchsorted(kept, [*rows.starts, len(rows)]))]


def apply_limit(
    key: str, rows: Rows, numbers: np.ndarray, lengths: np.ndarray, limit: int, overlong: str
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Drop, cut or refuse the rows that have more than `limit` tokens.

    Args:
        numbers: the rows that were measured, [count].
        lengths: their lengths in tokens, [count].
        overlong: the value of `data.overlong_prompts`.

    Returns:
        The numbers of the rows that stay, their lengths, and remarks for the user.
    """
    is_long = lengths > limit
    count = int(is_long.sum())
    if not count:
        return numbers, lengths, []
    has_answers = rows.reading.has_answers
    limit_key = "rollout.max_total_length" if has_answers else "data.max_prompt_length"

    if overlong in TRUNCATIONS and not has_answers:
        for number, length in zip(numbers[is_long], lengths[is_long], strict=True):
            if rows.has_images and sources_in(rows[number].messages):
                raise UserError(
                    f"{rows[number].where}: the prompt has {_counted(length)} tokens, and cutting "
                    f"it to {limit} could cut an image. Set data.overlong_prompts=drop, or raise "
                    f"{limit_key}."
                )
        remark = f"{key}: cut {count} of {len(rows)} prompts to {limit} tokens"
        return numbers, np.minimum(lengths, limit), [remark]

    if overlong != "drop":
        first = int(np.argmax(is_long))
        other_fix = ", or set data.overlong_prompts=drop" if key.endswith("_files") else ""
        raise UserError(
            f"{rows[numbers[first]].where}: the prompt has {_counted(lengths[first])} tokens, over "
            f"the limit of {limit}; so have {count} of {len(rows)} in {key}. Raise "
            f"{limit_key}{other_fix}."
        )
    if count == len(numbers):
        other_fix = "" if has_answers else " or lower the response limit"
        raise UserError(
            f"{key}: all {count} prompts are longer than {limit} tokens; the shortest has "
            f"{_counted(lengths.min())}. Raise {limit_key}{other_fix}."
        )
    remark = f"{key}: dropped {count} of {len(rows)} prompts over {limit} tokens"
    return numbers[~is_long], lengths[~is_long], [remark]


def _counted(length: int) -> str:
    return "far too many" if length == UNCOUNTED else str(length)
