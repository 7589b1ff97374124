"""Finds a record's conversation: its prompt, and for SFT and DPO its answers."""

import os
import re
from dataclasses import dataclass
from typing import Any

from megarl.config import DataConfig
from megarl.data import limits
from megarl.data.columns import Record, as_list, is_blank, structured
from megarl.data.template import PromptTemplate
from megarl.images import BadImage
from megarl.renderers.messages import Messages, ReadImage, normalised, with_completion
from megarl.utils.errors import UserError

TEXT_KEYS = ("prompt", "question", "problem")
CHAT_KEYS = ("messages", "conversations")
ALPACA_KEY = "instruction"
COMPLETION_KEYS = ("completion", "response", "solution", "answer")

_ANSWERERS = ("assistant", "gpt", "model", "bot", "chatbot")
_SPEAKERS = (*_ANSWERERS, "user", "human", "system", "developer")
_OPENS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](?:(?:role|from)["']\s*:\s*["'](?:user|human|system|assistant|gpt)\b"""
    r"""|content["'].*["']role["'])""",
    re.DOTALL,
)
_HH_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # in Anthropic's hh-rlhf


@dataclass
class Prompt:
    """A prompt is the part of a row that the model reads and is not trained on.

    Attributes:
        key: the column that holds it, or the template's first column.
        is_text: it is one plain text, which TRL calls the standard format.
        cell: the column's value, if the messages are made from that alone.
    """

    messages: Messages
    key: str
    is_text: bool
    cell: Any = None


def read_prompt(
    record: Record, keys: tuple[str, ...], template: PromptTemplate | None, read_image: ReadImage
) -> Prompt | None:
    """Build a row's prompt from `data.prompt_template` or from its first column among `keys`."""
    if template:
        prompt = _from_template(record, template, read_image)
    else:
        key = record.first_key(keys)
        if key is None:
            return None
        limits.check_depth([record.peek(key)], record.where)
        cell = record.get_clean(key)
        messages = read_messages(cell, "user", record.where, read_image)
        prompt = Prompt(messages, key, not _holds_messages(cell, "user"), record.peek(key))
        if prompt.is_text and key.casefold() == ALPACA_KEY:
            _add_alpaca_input(prompt, record)
    if prompt.is_text:
        _add_history(prompt, record, read_image)
    return prompt


def _from_template(record: Record, template: PromptTemplate, read_image: ReadImage) -> Prompt:
    """Fill `data.prompt_template` from a row. A column of messages gives its last user message."""
    values = {}
    messages: Messages = [{"role": "user", "content": ""}]
    place = 0
    is_text = True
    for column in dict.fromkeys(template.columns):
        if not record.has_column(column):
            advice = "data.prompt_template without it (a brace that is text is written twice)"
            raise record.missing([column], advice)
        value = record.get_clean(column)
        limits.check_depth([value], record.where)
        if is_text and _is_conversation(value, _SPEAKERS):
            messages = read_messages(value, "user", record.where, read_image)
            users = [index for index, message in enumerate(messages) if message["role"] == "user"]
            place = max(users, default=0)
            value = messages[place]["content"]
            is_text = False
        values[column] = as_list(value) if record.header else value
    if all(map(is_blank, values.values())):
        raise record.missing(template.columns, "data.prompt_template")
    messages[place] = messages[place] | {"content": template.fill(values)}
    return Prompt(_valid_unicode(messages, record.where), template.columns[0], is_text)


def _add_alpaca_input(prompt: Prompt, record: Record) -> None:
    given = record.peek("input")
    if not isinstance(given, str | int | float):
        return
    record.get("input")
    if str(given).strip().casefold() in ("", "<noinput>"):
        return
    text = f"{prompt.messages[0]['content']}\n\n{given}"
    prompt.messages = _valid_unicode([{"role": "user", "content": text}], record.where)
    prompt.cell = None


def _add_history(prompt: Prompt, record: Record, read_image: ReadImage) -> None:
    """Put the earlier turns from a row's `history` column before its prompt."""
    history = as_list(record.peek("history"))
    if not isinstance(history, list) or not history:
        return
    if all(_is_text_pair(pair) for pair in history):
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in history)
        history = [{"role": role, "content": text} for turn in turns for role, text in turn]
    if not _is_conversation(history, _SPEAKERS):
        return
    record.get("history")
    prompt.messages = read_messages(history, "user", record.where, read_image) + prompt.messages
    prompt.is_text = False
    prompt.cell = None


def _is_text_pair(pair: Any) -> bool:
    is_pair = isinstance(pair, list | tuple) and len(pair) == 2
    return is_pair and all(isinstance(text, str) for text in pair)


def read_demonstration(
    prompt: Prompt, record: Record, data: DataConfig, read_image: ReadImage
) -> Messages:
    """Return a whole conversation for SFT, in which only the answers to train have a weight.

    The answer is either in the prompt's own messages, or in a column of its own as in TRL. If
    that column is empty, the conversation ends with an empty answer.
    """
    is_alpaca = prompt.key.casefold() == ALPACA_KEY
    keys: tuple[str, ...] = ("output", *COMPLETION_KEYS)
    if not is_alpaca:
        keys = (*COMPLETION_KEYS, "output")
    if data.answer_key:
        keys = (data.answer_key,)
    elif _is_finished(prompt, record):
        return prompt.messages

    if not any(map(record.has_column, keys)):
        if data.answer_key:
            raise record.missing(keys, "data.answer_key")
        if any(message["role"] == "assistant" for message in prompt.messages[1:]):
            return prompt.messages
        raise UserError(
            f"{record.where}: sft has nothing to learn here. The row needs a message from the "
            f"assistant after the first one, or a value under {' or '.join(keys)} "
            "(data.answer_key)."
        )
    completion = _answer(record.get_clean(*keys), record.where, read_image)
    if is_alpaca:  # its format counts the answers in `history` as demonstrations too
        return prompt.messages + completion
    return with_completion(prompt.messages, completion)


def _is_finished(prompt: Prompt, record: Record) -> bool:
    """Return whether an SFT row's prompt column already ends with the complete answer."""
    last = prompt.messages[-1]
    if last["role"] != "assistant":
        return False
    if prompt.key.casefold() not in CHAT_KEYS:
        return not record.has_column("completion") and not record.has_column("response")
    # Published conversations often have a copy of their answer, or its label, in other columns.
    completion = record.peek("completion")
    if isinstance(completion, str):
        return completion.strip() in last["content"]
    if isinstance(completion, list) and completion and prompt.cell:
        return bool(completion[-1] == structured(prompt.cell)[-1])
    return True


def read_answer(record: Record, key: str, read_image: ReadImage) -> Messages:
    """Return the messages in the column `chosen` or `rejected` of a preference row."""
    if not record.has_column(key):
        raise UserError(
            f"{record.where}: a preference row needs the columns chosen and rejected. The row "
            f"has: {', '.join(map(str, record.cells)):.300}."
        )
    return _answer(record.get_clean(key), record.where, read_image)


def split_preference(
    prompt: Messages, chosen: Messages, rejected: Messages, where: str
) -> tuple[Messages, Messages, Messages]:
    """Return a preference row's prompt, and its two answers without that prompt.

    As in TRL, the prompt may be implicit: both answers then begin with it.

    Args:
        prompt: the messages of the prompt's own column, or none.
    """
    if not prompt and len(chosen) == len(rejected) == 1:
        chosen, rejected = _split_texts(chosen[0], rejected[0])
    if chosen[0]["role"] == "assistant" or rejected[0]["role"] == "assistant":
        if not prompt:
            raise UserError(
                f"{where}: the row has no prompt, and chosen and rejected do not begin with the "
                "same one. Add a column prompt, or set data.prompt_key."
            )
        return prompt, chosen, rejected

    shared = 0
    while shared < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
        shared += 1
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1  # the answers begin after the last message that they both reply to
    implicit = chosen[:shared]
    texts = "\n".join(message["content"] for message in implicit)
    lacking = [message for message in prompt if message["content"].strip() not in texts]
    if not implicit or any(message["role"] != "system" for message in lacking):
        raise UserError(
            f"{where}: chosen and rejected must answer the same prompt, and this row has two "
            "different ones. Give the prompt once, or the same in each column."
        )
    return lacking + implicit, chosen[shared:], rejected[shared:]


def _split_texts(chosen: dict[str, Any], rejected: dict[str, Any]) -> tuple[Messages, Messages]:
    """Turn two texts that begin with the same prompt into two conversations."""
    texts = [chosen["content"], rejected["content"]]
    if all(_HH_TURN.match(text) for text in texts):
        return _hh_messages(texts[0]), _hh_messages(texts[1])
    common = os.path.commonprefix(texts)  # noqa: RUF071
    ends_word = all(not text[len(common) :][:1].isalnum() for text in texts)
    if not ends_word and len(common.split()) > 1 and not common[-1].isspace():
        common = common.rsplit(maxsplit=1)[0]
    elif not ends_word and common.isascii() and not common[-1:].isspace():
        common = ""  # a part of the first word. Chinese has no spaces, and splits anywhere.
    question = {"role": "user", "content": common.rstrip()}
    if not question["content"]:
        return [chosen], [rejected]
    start = len(question["content"])
    return (
        [question, chosen | {"content": texts[0][start:]}],
        [question, rejected | {"content": texts[1][start:]}],
    )


def _hh_messages(text: str) -> Messages:
    pieces = _HH_TURN.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    return [{"role": roles[speaker], "content": content} for speaker, content in turns]


def _answer(cell: Any, where: str, read_image: ReadImage) -> Messages:
    limits.check_depth([cell], where)
    if is_blank(cell):
        return [{"role": "assistant", "content": ""}]
    if isinstance(cell, int | float):
        cell = str(cell)
    if isinstance(cell, dict) and _speaker(cell) in _ANSWERERS:
        cell = [cell]
    return read_messages(cell, "assistant", where, read_image)


def read_messages(cell: Any, role: str, where: str, read_image: ReadImage) -> Messages:
    """Return the list of messages in a cell, or the cell's text as one message from `role`."""
    problem = ""
    if _holds_messages(cell, role):
        try:
            return _valid_unicode(normalised(structured(cell), read_image), where)
        except BadImage:
            raise
        except (ValueError, RecursionError) as error:
            problem = f": {error}"
    elif isinstance(cell, str) and cell.strip():
        return _valid_unicode([{"role": role, "content": cell}], where)
    what = "a prompt" if role == "user" else "an answer"
    raise UserError(
        f"{where}: {what} is text, or a list of messages with a role and a text content, "
        f"not {cell!r:.60}{problem}"
    )


def _holds_messages(cell: Any, role: str) -> bool:
    """Return whether a cell is meant as a list of messages, and not as a text that is JSON."""
    if not isinstance(cell, str):
        return isinstance(cell, list) and bool(cell)
    parsed = structured(cell)
    if isinstance(parsed, str):
        return bool(_OPENS_MESSAGES.match(cell))  # such as a cell that a spreadsheet has cut off
    return _is_conversation(parsed, _SPEAKERS if role == "user" else _ANSWERERS)


def _is_conversation(value: Any, speakers: tuple[str, ...]) -> bool:
    items = structured(value)
    return isinstance(items, list) and any(_speaker(item) in speakers for item in items)


def _speaker(item: Any) -> str | None:
    """Return the role of a message in OpenAI's or ShareGPT's form, and None for anything else."""
    if not isinstance(item, dict) or not item.keys() & {"content", "value", "text", "tool_calls"}:
        return None
    return str(item.get("role") or item.get("from")).strip().casefold()


def _valid_unicode(messages: Messages, where: str) -> Messages:
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeError as error:
        raise UserError(f"{where}: the prompt is not valid Unicode ({error})") from None
    return messages
