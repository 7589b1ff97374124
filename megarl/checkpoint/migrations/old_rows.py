"""Reproduces how release 0.1 read a data row, to match the data fingerprints in its checkpoints.

The code is frozen: a stored fingerprint can be matched only by the rules that made it. Nothing here
is trained on. Images are only counted, since the fingerprint has a mark in their place.
"""

import contextlib
import json
import re
from typing import Any

from megarl.config import DataConfig
from megarl.data.columns import Record, as_list, is_blank, structured
from megarl.data.store import Row
from megarl.images import is_picture
from megarl.renderers.messages import Message, Messages, without_nulls
from megarl.renderers.pictures import sources_in

_PROMPT_KEYS = ("prompt", "question", "problem", "messages", "conversations")
_CONVERSATION_KEYS = ("messages", "conversations", "prompt", "question", "problem")
_ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
_COMPLETION_KEYS = ("completion", "response", "solution", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_TAG = "<image>"
_MARK = "\ufffc"  # stands for an image that a content part holds

_NOT_PROSE = re.compile(r"\$[^$]*\$|\\\(.*?\\\)|\\\[.*?\\\]|\\[A-Za-z]+(?:\{[^{}]*\})?", re.DOTALL)
_CODE = re.compile(
    r"^\s*(?:assert\s|def \w+\(|import \w|from \w+ import |#include\s*<)", re.MULTILINE
)
_MARKED = re.compile(
    r"\\(?:boxed|fbox)\s?\{\s*[^\s}]|<answer>\s*\S.*</answer>"
    r"|####(?!.*####)(?![ *]*(?:Step\b|\d+\. |[^\W\d_]{2})[^\n]*\n\s*\S)\s*\S",
    re.DOTALL,
)


def messages_and_label(row: Row, data: DataConfig, is_sft: bool) -> tuple[Messages, Any]:
    """Return the messages and the label that release 0.1 put into the fingerprint for a row."""
    record = Record(row.record, row.where)
    default_keys = _CONVERSATION_KEYS if is_sft else _PROMPT_KEYS
    cell = record.get(*([data.prompt_key] if data.prompt_key else default_keys))
    clean = without_nulls if row.is_columnar else lambda value: value
    messages = _messages(clean(cell), "user")
    if is_sft:
        answer = clean(record.get(*([data.answer_key] if data.answer_key else _COMPLETION_KEYS)))
        ends_with_answer = bool(messages) and messages[-1]["role"] == "assistant"
        if answer not in (None, "") and (data.answer_key or not ends_with_answer):
            is_number = isinstance(answer, int | float)
            messages += _messages(str(answer) if is_number else answer, "assistant")
        return _with_tags(messages, _image_count(row, record, data)), None

    label = record.get(*([data.answer_key] if data.answer_key else _ANSWER_KEYS))
    image_count = _image_count(row, record, data) if row.messages else 0
    has_images = image_count or any(_MARK in message["content"] for message in messages)
    parsed = structured(cell)
    if not has_images and isinstance(parsed, list) and all(map(_is_message, parsed)):
        return parsed, label
    if messages and messages[-1]["role"] == "assistant" and not data.continue_final_message:
        return [], label  # only an environment's or an agent's rows got past this
    return _with_tags(messages, image_count), label


def was_unfit(label: Any) -> bool:
    """Return whether release 0.1 skipped a row because its label is not a usable math answer."""
    if isinstance(label, list | tuple):
        return bool(label) and all(map(was_unfit, label))
    if isinstance(label, dict):
        return True
    if not isinstance(label, str) or _MARKED.search(label):
        return False
    if label.strip().casefold() in ("proof", "notfound") or _CODE.search(label):
        return True
    if re.match(r'\s*(\[\s*)?\{\s*"', label) and not isinstance(_from_json(label), str):
        return True
    words = re.findall(r"(?<!\S)[^\W\d_]{2,}(?=[\s.,;:]|$)", _NOT_PROSE.sub(" ", label))
    return len(words) + len(re.findall(r"[\u3040-\u9fff]", label)) // 2 > 20


def _messages(cell: Any, role: str) -> Messages:
    parsed = structured(cell)
    if isinstance(parsed, list) and parsed:
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            return [_message(item) for item in parsed]
    if isinstance(cell, str) and cell.strip():
        return [{"role": role, "content": cell}]
    return []


def _message(item: Message) -> Message:
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message:
        role = message.pop("from").strip().lower()
        content = message.pop("value", None)
        message |= {"role": _ROLES.get(role, role), "content": content}
        if role == "function_call":
            calls = _from_json(content)
            calls = calls if isinstance(calls, list) else [calls]
            message |= {"role": "assistant", "content": "", "tool_calls": calls}
    calls = _from_json(message.pop("tool_calls", None))
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if message["role"] == "assistant":
        message.setdefault("content", "")
    beside = message.pop("images", [])
    if not isinstance(message["content"], str):
        parts = message["content"] if isinstance(message["content"], list) else [message["content"]]
        message["content"] = "".join(map(_text_of_part, parts))
    count = len(beside) if isinstance(beside, list | tuple) else 1
    if count and _TAG not in message["content"]:
        message["content"] = _MARK * count + message["content"]
    elif count:
        message["content"] = message["content"].replace(_TAG, _MARK)
    return message


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if is_picture(part):
        return _MARK
    kind = part.get("type") or ("image" if "image" in part else "text")
    return _MARK if "image" in kind else str(part["text"])


def _tool_call(call: Message) -> Message:
    function = call.get("function", call)
    arguments = _from_json(function.get("arguments") or {})
    described = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return ({"id": call["id"]} if call.get("id") else {}) | described


def _image_count(row: Row, record: Record, data: DataConfig) -> int:
    """Count a row's images as release 0.1 did, which ignored columns such as `image_1`."""
    if not sources_in(row.messages):
        return 0
    for key in filter(None, [data.image_key, "images", "image"]):
        cell = as_list(record.get(key))
        items = cell if isinstance(cell, list | tuple) else [cell]
        count = sum(not is_blank(item) for item in items)
        if count:
            return count
    return 0


def _with_tags(messages: Messages, image_count: int) -> Messages:
    """Mark a conversation's images with <image> tags, by default before the first user message."""
    tagged = [m | {"content": m["content"].replace(_MARK, _TAG)} for m in messages]
    has_place = any(_TAG in m["content"] for m in tagged if m["role"] != "assistant")
    if image_count and tagged and not has_place:
        first = next((message for message in tagged if message["role"] == "user"), tagged[0])
        first["content"] = _TAG * image_count + first["content"]
    return tagged


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def _from_json(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
