"""Turns records, from files or from a script, into rows: a prompt or conversation, and a label."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from megarl.config import AlgorithmConfig, DataConfig, RewardConfig
from megarl.data import limits
from megarl.data.columns import first_present, structured
from megarl.data.readers import find_files, read_records
from megarl.data.store import Row, Rows
from megarl.renderers.messages import is_message, is_trained
from megarl.utils.errors import UserError
from megarl.utils.user_code import GIVEN_OBJECT

PROMPT_KEYS = ("prompt", "question", "problem", "messages")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
CONVERSATION_KEYS = ("messages", "prompt", "question", "problem")
COMPLETION_KEYS = ("completion", "response", "solution", "answer")
_BROKEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")

# What each row must hold: a prompt, a prompt and its label, or for SFT the assistant's turns too.
Need = Literal["prompt", "label", "demonstration"]
TRAIN, VALIDATION = "data.train_files", "data.val_files"


def need_of(algorithm: AlgorithmConfig, reward: RewardConfig) -> Need:
    if not algorithm.generates:
        return "demonstration"
    return "label" if algorithm.uses_rewards and reward.is_math else "prompt"


def read_data(
    data: DataConfig, need: Need, given: Mapping[str, Iterable[Any]] | None = None
) -> dict[str, Rows]:
    """The training rows and the validation rows, by their keys, as far as those are set."""
    named = {TRAIN: data.train_files, VALIDATION: data.val_files}
    return {k: read_rows(k, v, data, need, (given or {}).get(k)) for k, v in named.items() if v}


def read_rows(
    key: str,
    patterns: Sequence[str],
    data: DataConfig,
    need: Need,
    given: Iterable[Any] | None = None,
) -> Rows:
    """The rows of the files that `key` names, or of the records `given` in their place."""
    default_keys = CONVERSATION_KEYS if need == "demonstration" else PROMPT_KEYS
    prompt_keys = (data.prompt_key,) if data.prompt_key else default_keys
    if given is None:
        records = _from_files(key, patterns, prompt_keys, data.encoding)
    else:
        records = _from_script(name := key.removeprefix("data.").replace("files", "data"), given)
    rows = Rows()
    for where, default_source, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{where}: expected an object with a prompt, not {record!r:.60}")
        if all(value is None for value in record.values()):
            continue
        if (prompt := first_present(record, prompt_keys, where)) is None:
            raise _missing(where, record, prompt_keys, "data.prompt_key")
        if need == "demonstration":
            messages, label, extra = _demonstration(prompt, record, data.answer_key, where)
        else:
            label = _label(record, data.answer_key, need == "label", where)
            messages, extra = _prompt_messages(prompt, where), _extra_info(record, where)
        limits.check_depth([messages, label, extra], where)
        source = str(first_present(record, ["data_source"], where) or default_source)
        rows.append(Row(len(rows), messages, label, source, extra, where))
    if not rows:
        raise UserError(
            f"{key}: there are no rows in {', '.join(patterns)}"
            if given is None
            else f"{name} has no rows"
        )
    return rows


def rows_of_prompts(prompts: Iterable[Any]) -> Rows:
    """For `Policy.generate`, whose prompts are texts or lists of messages."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list of texts or of conversations, not {prompts!r:.60}")
    rows = Rows()
    for index, prompt in enumerate(prompts):
        where = f"prompts[{index}]"
        rows.append(Row(index, _prompt_messages(prompt, where), None, "prompts", {}, where))
    return rows


def _from_files(
    key: str, patterns: Sequence[str], prompt_keys: Sequence[str], encoding: str | None
) -> Iterator[tuple[str, str, Any]]:
    if GIVEN_OBJECT in patterns:
        raise UserError(f"{key} was an argument of megarl.train. Pass it again, or set the key.")
    for file, default_source in find_files(key, patterns):
        for place, record in read_records(file, prompt_keys, encoding):
            yield f"{file}, {place}", default_source, record


def _from_script(name: str, given: Iterable[Any]) -> Iterator[tuple[str, str, Any]]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UserError(
            f"{name} must be a list of dicts or one split of a datasets.Dataset, "
            f"not a {type(given).__name__}. Files go in the config."
        )
    for index, record in enumerate(given):
        yield f"{name}[{index}]", name, _plain(record)


def _plain(value: Any) -> Any:
    """pandas and NumPy put arrays and scalars of their own where a file has lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _label(record: dict[str, Any], answer_key: str | None, is_needed: bool, where: str) -> Any:
    keys = (answer_key,) if answer_key else ANSWER_KEYS
    label = first_present(record, keys, where)
    if (is_needed and label in (None, "", [])) or (label is None and answer_key):
        raise _missing(where, record, keys, "data.answer_key")
    return label


def _extra_info(record: dict[str, Any], where: str) -> Any:
    extra = first_present(record, ["extra_info"], where)
    is_null = record.get("extra_info", {}) is None  # as verl, which passes it on
    return {} if extra is None and not is_null else structured(extra)


def _missing(where: str, record: dict[str, Any], keys: Sequence[str], setting: str) -> UserError:
    return UserError(
        f"{where}: no value under {' or '.join(keys)}. The row has: {', '.join(record):.300}. "
        f"Mend the row, or set {setting}."
    )


def _prompt_messages(prompt: Any, where: str) -> list[dict[str, Any]]:
    messages = _messages(structured(prompt), prompt, "user", where)
    if messages[-1]["role"] == "assistant":
        raise UserError(
            f"{where}: the prompt ends with the assistant's message, so the model would read "
            "the answer. Remove that message."
        )
    return messages


def _demonstration(
    prompt: Any, record: dict[str, Any], answer_key: str | None, where: str
) -> tuple[list[dict[str, Any]], None, dict[str, Any]]:
    """The whole conversation. Its answer may stand in a column of its own, as TRL's does."""
    messages = _messages(_without_nulls(structured(prompt)), prompt, "user", where)
    keys = (answer_key,) if answer_key else COMPLETION_KEYS
    if (answer := first_present(record, keys, where)) is None and answer_key:
        raise _missing(where, record, keys, "data.answer_key")
    if answer not in (None, "") and (answer_key or messages[-1]["role"] != "assistant"):
        answer = str(answer) if isinstance(answer, int | float) else answer
        messages += _messages(_without_nulls(structured(answer)), answer, "assistant", where)
    if not any(is_trained(messages, index) for index in range(len(messages))):
        raise UserError(
            f"{where}: sft has nothing to learn here. The row needs a message from the assistant "
            f"after the first one, or a value under {' or '.join(keys)} (data.answer_key)."
        )
    return messages, None, {"tools": structured(first_present(record, ["tools"], where)) or None}


def _without_nulls(messages: Any) -> Any:
    """Parquet gives every message all keys, and a turn that only calls tools has no content."""
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        return messages
    present = [{k: v for k, v in message.items() if v is not None} for message in messages]
    return [{"content": ""} | m if m.get("tool_calls") else m for m in present]


def _messages(parsed: Any, cell: Any, role: str, where: str) -> list[dict[str, Any]]:
    """The list of messages in a cell, or its text as one message from `role`."""
    if isinstance(parsed, list) and parsed and all(map(is_message, parsed)):
        messages = list(parsed)
    elif isinstance(cell, str) and cell.strip() and not _BROKEN_MESSAGES.match(cell):
        messages = [{"role": role, "content": cell}]
    else:
        raise UserError(
            f"{where}: {'a prompt' if role == 'user' else 'an answer'} is text, or a list of "
            f"messages with a role and a text content, not {cell!r:.60}"
        )
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeError as error:
        raise UserError(f"{where}: the prompt is not valid Unicode ({error})") from None
    return messages
