"""Finds a record's conversation: its messages and its system prompt."""

import re
from typing import Any

from megarl.config import DataConfig
from megarl.data.columns import first_present, missing, structured
from megarl.images import BadImage
from megarl.renderers import pictures
from megarl.renderers.messages import (
    Messages,
    ReadImage,
    is_message,
    is_trained,
    normalised,
)
from megarl.utils.errors import UserError

COMPLETION_KEYS = ("completion", "response", "solution", "answer")
_BROKEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


def prompt_messages(cell: Any, data: DataConfig, where: str, read_image: ReadImage) -> Messages:
    messages = _messages(cell, "user", where, read_image)
    if messages[-1]["role"] == "assistant" and not data.continue_final_message:
        raise UserError(
            f"{where}: the prompt ends with the assistant's message, so the model would read "
            "the answer. Remove that message, or if the model should go on from it, set "
            "data.continue_final_message=true."
        )
    return messages


def demonstration(
    cell: Any, record: dict[str, Any], data: DataConfig, where: str, read_image: ReadImage
) -> Messages:
    """The whole conversation. Its answer may stand in a column of its own, as TRL's does."""
    messages, answer_key = _messages(cell, "user", where, read_image), data.answer_key
    keys = (answer_key,) if answer_key else COMPLETION_KEYS
    if (answer := first_present(record, keys, where)) is None and answer_key:
        raise missing(where, record, keys, "data.answer_key")
    if answer not in (None, "") and (answer_key or messages[-1]["role"] != "assistant"):
        answer = str(answer) if isinstance(answer, int | float) else answer
        messages += _messages(answer, "assistant", where, read_image)
    if not any(is_trained(messages, index) for index in range(len(messages))):
        raise UserError(
            f"{where}: sft has nothing to learn here. The row needs a message from the assistant "
            f"after the first one, or a value under {' or '.join(keys)} (data.answer_key)."
        )
    return messages


def as_written(cell: Any, messages: Messages) -> Messages:
    """The messages before they were normalised, which a checkpoint's fingerprint goes by."""
    if pictures.sources_in(messages):  # whose paths change when the data's folder moves
        return list(map(pictures.without_images, messages))
    parsed = structured(cell)
    return parsed if isinstance(parsed, list) and all(map(is_message, parsed)) else messages


def system_of(record: dict[str, Any], where: str) -> str | None:
    own = first_present(record, ["system", "system_prompt"], where)
    return own if isinstance(own, str) and own.strip() else None


def _messages(cell: Any, role: str, where: str, read_image: ReadImage) -> Messages:
    """The list of messages in a cell, or its text as one message from `role`."""
    parsed, problem = structured(cell), None
    if isinstance(parsed, list) and parsed:
        try:
            return _valid_unicode(normalised(parsed, read_image), where)
        except BadImage:
            raise
        except (ValueError, RecursionError) as error:
            problem = error
    if isinstance(cell, str) and cell.strip() and not _BROKEN_MESSAGES.match(cell):
        return _valid_unicode([{"role": role, "content": cell}], where)
    raise UserError(
        f"{where}: {'a prompt' if role == 'user' else 'an answer'} is text, or a list of "
        f"messages with a role and a text content, not {cell!r:.60}"
        + f": {problem}"
        * bool(problem)
    )


def _valid_unicode(messages: Messages, where: str) -> Messages:
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeError as error:
        raise UserError(f"{where}: the prompt is not valid Unicode ({error})") from None
    return messages
