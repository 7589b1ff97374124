"""Finds the prompt and the label in each record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.config import DataConfig
from megarl.data.readers import default_source, find_files, read_records
from megarl.errors import UserError

PROMPT_KEYS = ("prompt", "question", "problem", "messages")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # 0-based, over all files, counting rows that are later dropped
    messages: list[dict[str, Any]]
    ground_truth: Any
    data_source: str
    extra_info: Any


def read_rows(key: str, patterns: Sequence[str], data: DataConfig, needs_label: bool) -> list[Row]:
    rows: list[Row] = []
    for file in find_files(key, patterns):
        rows += _rows_of(file, len(rows), data, needs_label)
    if not rows:
        raise UserError(f"{key}: there are no rows in {', '.join(patterns)}")
    return rows


def _rows_of(file: str, first: int, data: DataConfig, needs_label: bool) -> Iterator[Row]:
    prompt_keys = (data.prompt_key,) if data.prompt_key else PROMPT_KEYS
    answer_keys = (data.answer_key,) if data.answer_key else ANSWER_KEYS
    source = default_source(file)
    for number, (place, record) in enumerate(read_records(file), first):
        where = f"{file}, {place}"
        if not isinstance(record, dict):
            raise UserError(f"{where}: expected an object with a prompt, not {record!r:.60}")
        prompt, label = _first_present(record, prompt_keys), _first_present(record, answer_keys)
        if prompt is None:
            raise _missing(where, record, prompt_keys, "data.prompt_key")
        if label is None and (needs_label or data.answer_key):
            raise _missing(where, record, answer_keys, "data.answer_key")
        data_source = str(record.get("data_source") or source)
        yield Row(
            number, _messages(prompt, where), label, data_source, record.get("extra_info", {})
        )


def _first_present(record: dict[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        value: Any = record
        for part in [key] if key in record else key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def _missing(where: str, record: dict[str, Any], keys: Sequence[str], setting: str) -> UserError:
    return UserError(
        f"{where}: no value under {' or '.join(keys)}. The row has: {', '.join(record)}. "
        f"Mend the row, or set {setting}."
    )


def _messages(prompt: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
        return prompt
    raise UserError(
        f"{where}: a prompt is text, or a list of messages with a role and a text content, "
        f"not {prompt!r:.60}"
    )


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))
