"""Finds the prompt and the label in each record."""

import re
from collections.abc import Sequence
from typing import Any

from megarl.config import Config, DataConfig
from megarl.data import limits
from megarl.data.columns import first_present, structured
from megarl.data.readers import find_files, read_records
from megarl.data.store import Row, Rows
from megarl.renderers.messages import is_message
from megarl.utils.errors import UserError

PROMPT_KEYS = ("prompt", "question", "problem", "messages")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
_BROKEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def read_data(config: Config) -> dict[str, Rows]:
    """By the key that names the files."""
    data = config.data
    files = {"data.train_files": data.train_files, "data.val_files": data.val_files}
    return {k: read_rows(k, files[k], data, config.has_math_reward) for k in files if files[k]}


def read_rows(key: str, patterns: Sequence[str], data: DataConfig, needs_label: bool) -> Rows:
    prompt_keys = (data.prompt_key,) if data.prompt_key else PROMPT_KEYS
    answer_keys = (data.answer_key,) if data.answer_key else ANSWER_KEYS
    rows = Rows()
    for file, default_source in find_files(key, patterns):
        for place, record in read_records(file, prompt_keys, data.encoding):
            where = f"{file}, {place}"
            if not isinstance(record, dict):
                raise UserError(f"{where}: expected an object with a prompt, not {record!r:.60}")
            if all(value is None for value in record.values()):
                continue
            prompt, label, source, extra = (
                first_present(record, keys, where)
                for keys in (prompt_keys, answer_keys, ["data_source"], ["extra_info"])
            )
            if prompt is None:
                raise _missing(where, record, prompt_keys, "data.prompt_key")
            if (label in (None, "", []) and needs_label) or (label is None and data.answer_key):
                raise _missing(where, record, answer_keys, "data.answer_key")
            is_null = record.get("extra_info", {}) is None  # as verl, which passes it on
            extra = {} if extra is None and not is_null else structured(extra)
            messages = _messages(prompt, where)
            limits.check_depth([messages, label, extra], where)
            source = str(source or default_source)
            rows.append(Row(len(rows), messages, label, source, extra, where))
    if not rows:
        raise UserError(f"{key}: there are no rows in {', '.join(patterns)}")
    return rows


def _missing(where: str, record: dict[str, Any], keys: Sequence[str], setting: str) -> UserError:
    return UserError(
        f"{where}: no value under {' or '.join(keys)}. The row has: {', '.join(record):.300}. "
        f"Mend the row, or set {setting}."
    )


def _messages(prompt: Any, where: str) -> list[dict[str, Any]]:
    messages = structured(prompt)
    if isinstance(messages, list) and messages and all(map(is_message, messages)):
        texts = [message["content"] for message in messages]
        if messages[-1]["role"] == "assistant":
            raise UserError(
                f"{where}: the prompt ends with the assistant's message, so the model would read "
                "the answer. Remove that message."
            )
    elif isinstance(prompt, str) and prompt.strip() and not _BROKEN_MESSAGES.match(prompt):
        texts, messages = [prompt], [{"role": "user", "content": prompt}]
    else:
        raise UserError(
            f"{where}: a prompt is text, or a list of messages with a role and a text content, "
            f"not {prompt!r:.60}"
        )
    try:
        "".join(texts).encode()
    except UnicodeError as error:
        raise UserError(f"{where}: the prompt is not valid Unicode ({error})") from None
    return list(messages)
