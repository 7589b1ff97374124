"""What counts as a chat message, in data, in an environment's reply and in an agent's call.

megarl keeps messages as chat templates want them: a role, a text, and tool calls whose arguments
are a dict. OpenAI's and ShareGPT's forms are turned into that. pictures.py adds images.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from megarl import images
from megarl.renderers import pictures

Message = dict[str, Any]
Messages = list[Message]
ReadImage = Callable[[Any], str]  # gives the source of an image in any form
RAW = "is_raw"  # a key that marks a prompt which gets no chat template
BEGUN = "begun"  # a key: how many characters of an assistant's text the prompt has given
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SPEAKERS = (*_SHAREGPT_ROLES, *_SHAREGPT_ROLES.values(), "system", "function_call")


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def is_trained(messages: Messages, index: int) -> bool:
    """SFT trains the assistant's turns, but not an opening one or one with OpenAI's `weight: 0`."""
    message = messages[index]
    return index > 0 and message["role"] == "assistant" and message.get("weight") != 0


def is_empty(message: Message) -> bool:
    """Return whether a message has neither text nor a tool call, beyond what its prompt began."""
    text = message["content"][message.get(BEGUN, 0) :]
    return not text.strip() and not message.get("tool_calls")


def with_completion(prompt: Messages, completion: Messages) -> Messages:
    """Join a prompt and its completion into a conversation that trains the completion alone.

    Where the prompt ends with a begun answer, the completion's first message continues it.
    """
    history = [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt]
    if not history or not completion:
        return history + completion
    last = prompt[-1]
    first = completion[0]
    if not last["role"] == first["role"] == "assistant" or "tool_calls" in last:
        return history + completion
    begun = {key: value for key, value in last.items() if key != "weight"}
    whole = begun | first | {"content": last["content"] + first["content"]}
    return [*history[:-1], whole | {BEGUN: len(last["content"])}, *completion[1:]]


def with_system_prompt(messages: Messages, text: str | None) -> Messages:
    if not text or not messages or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": text}, *messages]


def without_nulls(value: Any) -> Any:
    """Parquet gives every object in a column all keys, with null where it had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def normalised(items: Any, read_image: ReadImage = images.source_of) -> Messages:
    """A list of messages in any known form. Raises a ValueError that says what is wrong."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"expected a list of messages, not {items!r:.60}")
    present = ({k: v for k, v in item.items() if v is not None} for item in items)
    return [_normalised(message, read_image) for message in present]


def _normalised(message: Message, read_image: ReadImage) -> Message:
    if "role" not in message and isinstance(message.get("from"), str):
        role, content = message.pop("from").strip().lower(), message.pop("value", None)
        if role not in _SPEAKERS:
            raise ValueError(f"`from` must be one of {', '.join(_SPEAKERS)}, not {role!r:.30}")
        message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
        if role == "function_call":
            calls = _from_json(content)
            calls = calls if isinstance(calls, list) else [calls]
            message |= {"role": "assistant", "content": "", "tool_calls": calls}
    if calls := _from_json(message.pop("tool_calls", None)):
        if not isinstance(calls, list):
            raise ValueError(f"tool_calls must be a list, not {calls!r:.60}")
        message |= {"tool_calls": list(map(_tool_call, calls))}
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    beside = message.pop("images", [])
    if images.is_picture(message.get("content")):
        message["content"] = [message["content"]]
    if isinstance(message.get("content"), list):
        message |= content_of(message["content"], read_image)
    if not is_message(message):
        raise ValueError(f"a message needs a role and a text content, not {message!r:.60}")
    sources = list(map(read_image, beside if isinstance(beside, list | tuple) else [beside]))
    if message["role"] == "assistant" and (sources or "images" in message):
        raise images.BadImage("the assistant's message has an image, and the model writes text")
    return pictures.attached([message], sources)[0]


def content_of(parts: Sequence[Any], read_image: ReadImage) -> Message:
    """The `content` that a list of parts makes, and its `images` if it has any."""
    if not (sources := [read_image(part) for part in parts if is_image_part(part)]):
        return {"content": "".join(map(_text_of_part, parts))}
    mark = pictures.MARK
    texts = (mark if is_image_part(p) else _text_of_part(p).replace(mark, "") for p in parts)
    return {"content": "".join(texts), "images": sources}


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return images.is_picture(part)
    return (part.get("type") or "image" * ("image" in part)) in pictures.PART_TYPES


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else None
    if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return str(part["text"])
    raise ValueError(
        f"a message has a part of the type {kind!r:.30}, and megarl reads only text and images"
    )


def _from_json(value: Any) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _tool_call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a function with a name, not {call!r:.60}")
    arguments = _from_json(function.get("arguments") or {})
    described = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return ({"id": call["id"]} if call.get("id") else {}) | described


def tool_schemas(tools: Any) -> list[Message] | None:
    """A list of schemas in OpenAI's form, from one with or without its wrapper."""
    if not (tools := _from_json(tools)):
        return None
    listed: list[Any] = list(map(_from_json, tools)) if isinstance(tools, list | tuple) else [None]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
        raise ValueError(f"tools must be a list of schemas with a name, not {tools!r:.60}")
    return [t if "function" in t else {"type": "function", "function": t} for t in listed]


def answering(calls: Sequence[Message], replies: Messages) -> Messages:
    """Some templates need each tool's reply to name its call. Unnamed ones are taken in order."""
    unanswered, named = list(calls), []
    for reply in replies:
        if reply["role"] == "tool" and unanswered:
            id = reply.get("tool_call_id")
            call = next((c for c in unanswered if c.get("id") == id), unanswered[0])
            unanswered.remove(call)
            reply = {"tool_call_id": call.get("id"), "name": call["function"]["name"]} | reply
        named.append(reply)
    return named


def as_openai(message: Message) -> Message:
    """OpenAI's API has a call's arguments as JSON text."""

    def call(own: Message) -> Message:
        text = json.dumps(own["function"]["arguments"], ensure_ascii=False)
        return own | {"function": own["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(call, calls))} if calls else message
