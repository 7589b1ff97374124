"""Brings chat messages into one form, be they from data, an environment or an agent.

A message in that form has a `role` and a text as `content`. It may have `images` (see pictures.py).
An assistant's message may also have `reasoning_content`, `tool_calls` (see calls.py) and a `weight`
on its loss.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from megarl import images
from megarl.renderers import pictures
from megarl.renderers.calls import from_json, read_calls, text_and_calls
from megarl.renderers.weights import with_weight

Message = dict[str, Any]
Messages = list[Message]
ReadImage = Callable[[Any], str]  # gives the source of an image in any form
RAW = "is_raw"  # a key that marks a prompt which gets no chat template
BEGUN = "begun"  # a key: how many characters of an assistant's text the prompt has given
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_CALL = "tool_call"  # the role of a message that holds nothing but the assistant's calls
_SPELLINGS = {
    "user": ("human", "user", "prompter"),
    "assistant": ("gpt", "assistant", "model", "bot", "ai", "chatbot", "chatgpt"),
    "system": ("system", "developer"),
    _CALL: ("function_call", "tool_call", "tool_calls"),
    "tool": (
        "tool",
        "observation",
        "function",
        "ipython",
        "tool_response",
        "tool_result",
        "tool_output",
        "function_response",
        "function_result",
        "function_call_output",
    ),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REASONING_PARTS = ("thinking", "reasoning")


def normalised(items: Any, read_image: ReadImage = images.source_of) -> Messages:
    """Convert a list of chat messages from any supported format to megarl's standard one.

    Raises:
        ValueError: A message cannot be read. The text says why.
    """
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"expected a list of messages, not {items!r:.60}")
    messages: Messages = []
    for item in items:
        message = _with_role({key: value for key, value in item.items() if value is not None})
        holds_only_calls = message.get("role") == _CALL
        message = _with_calls(message)
        if message.get("role") == "assistant":
            message = with_weight(_with_reasoning(message))
        message = _with_content(message, read_image)
        if holds_only_calls and messages and _is_same_turn(messages[-1], message):
            calls = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            messages[-1] = messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _with_role(message: Message) -> Message:
    """Give a message the standard name of its role, and its text the key `content`."""
    if "role" not in message and isinstance(message.get("from"), str):  # ShareGPT
        speaker = message.pop("from")
        if _spelling(speaker) not in _ROLES:
            raise ValueError(f"`from` must be one of {', '.join(_ROLES)}, not {speaker!r:.30}")
        message["role"] = speaker
    elif "role" not in message and message.get("type") == "function_call":  # OpenAI's Responses
        return {"role": _CALL, "content": message}
    elif "role" not in message and message.get("type") == "function_call_output":
        result = {"role": "tool", "content": message.get("output")}
        return result | {"tool_call_id": message.get("call_id")}
    for key in ("value", "text", "refusal"):
        if "content" not in message and key in message:
            message["content"] = message.pop(key)
    if isinstance(message.get("role"), str):
        # A role of the user's own stays. If the template drops it, completeness.py says so.
        message["role"] = _ROLES.get(_spelling(message["role"]), message["role"])
    return message


def _spelling(role: str) -> str:
    return role.strip().lower().replace("-", "_").replace(" ", "_")


def _with_calls(message: Message) -> Message:
    """Gather a message's tool calls under the key `tool_calls`, wherever they stood."""
    calls = read_calls(message.pop("tool_calls", None))
    for key in ("function_call", "tool_call"):
        calls += read_calls(message.pop(key, None))
    if message.get("role") == _CALL:
        if not calls:
            message["content"], calls = text_and_calls(message.get("content", message))
        if not calls:
            raise ValueError("a message whose role is a tool call holds no call")
        message["role"] = "assistant"
    if calls:
        message["tool_calls"] = calls
    return message


def _with_reasoning(message: Message) -> Message:
    """Gather an assistant's reasoning under the key `reasoning_content`, wherever it stood."""
    found = [message[key] for key in REASONING_KEYS if message.get(key)]
    if isinstance(message.get("content"), list):
        thoughts = [_thought(part) for part in message["content"] if _is_thought(part)]
        message["content"] = [part for part in message["content"] if not _is_thought(part)]
        if any(thoughts):
            found.append("\n\n".join(thoughts))
    if not all(isinstance(text, str) for text in found):
        raise ValueError(f"a message's reasoning must be a text, not {found!r:.60}")
    if len({text.strip() for text in found}) > 1:
        keys = " and ".join(key for key in (*REASONING_KEYS, "content") if message.get(key))
        raise ValueError(f"a message has two different reasonings, among its {keys}. Keep one")
    if not found:
        return {key: value for key, value in message.items() if key not in REASONING_KEYS}
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS[1:]}
    return rest | {"reasoning_content": found[0]}


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _thought(part: Message) -> str:
    text = part.get(part["type"]) or part.get("text") or ""
    return "".join(map(_text_of_part, text if isinstance(text, list) else [text]))


def _with_content(message: Message, read_image: ReadImage) -> Message:
    """Turn a message's content into one text, and list its images beside it."""
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    beside = message.pop("images", [])
    content = message.get("content")
    if images.is_picture(content):
        content = [content]
    if message.get("role") == "tool" and _is_json_result(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        message |= content_of(content, read_image)
    if not is_message(message):
        raise ValueError(f"a message needs a role and a text content, not {message!r:.60}")
    sources = list(map(read_image, beside if isinstance(beside, list | tuple) else [beside]))
    if message["role"] == "assistant" and (sources or "images" in message):
        raise images.BadImage("the assistant's message has an image, and the model writes text")
    return pictures.attached([message], sources)[0]


def _is_json_result(content: Any) -> bool:
    """Return whether a tool's result is a value to serialize as JSON, not text or content."""
    if not isinstance(content, list):
        return isinstance(content, dict | int | float)
    return any(
        _is_json_result(item)
        and not (isinstance(item, dict) and {"type", "text", "image"} & {*item})
        for item in content
    )


def _is_same_turn(earlier: Message, calls: Message) -> bool:
    """Return whether a message with only tool calls continues the assistant's message before it."""
    is_bare = not calls["content"] and "reasoning_content" not in calls
    is_weighted_alike = earlier.get("weight", 1) == calls.get("weight", 1)
    return earlier["role"] == "assistant" and is_bare and is_weighted_alike


def content_of(parts: Sequence[Any], read_image: ReadImage) -> Message:
    """Return the `content` that a list of content parts makes, and its `images` if it has any."""
    sources = [read_image(part) for part in parts if is_image_part(part)]
    if not sources:
        return {"content": "".join(map(_text_of_part, parts))}
    mark = pictures.MARK
    texts = (mark if is_image_part(p) else _text_of_part(p).replace(mark, "") for p in parts)
    return {"content": "".join(texts), "images": sources}


def is_image_part(part: Any) -> bool:
    """Return whether an item of a message's content is an image, or a part that holds one."""
    if not isinstance(part, dict):
        return images.is_picture(part)
    if part.get("type"):
        return part["type"] in pictures.PART_TYPES
    return "image" in part


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = (part.get("type") or "text") if isinstance(part, dict) else None
    if kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
        return str(part["text"])
    raise ValueError(
        f"a message has a part of the type {kind!r:.30}, and megarl reads only text and images"
    )


def tool_schemas(tools: Any) -> list[Message] | None:
    """Return tool schemas in OpenAI's form, whether or not they come in its `function` wrapper."""
    tools = from_json(tools)
    if not tools:
        return None
    listed: list[Any] = list(map(from_json, tools)) if isinstance(tools, list | tuple) else [None]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
        raise ValueError(f"tools must be a list of schemas with a name, not {tools!r:.60}")
    return [t if "function" in t else {"type": "function", "function": t} for t in listed]


def without_nulls(value: Any) -> Any:
    """Remove the null fields that Parquet adds to give every object of a column the same keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


# What follows works on messages that are in the one form.


def is_message(item: Any) -> bool:
    """Return whether a value is a dict with texts as its `role` and its `content`."""
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def is_trained(messages: Messages, index: int) -> bool:
    """Return whether SFT trains a message: an assistant's that is not first and has a weight."""
    message = messages[index]
    return index > 0 and message["role"] == "assistant" and message.get("weight") != 0


def is_empty(message: Message) -> bool:
    """Return whether a message has no tool call, and no text beyond what the prompt prefilled."""
    text = message["content"][message.get(BEGUN, 0) :]
    return not (text.strip() or message.get("tool_calls") or message.get("function_calls"))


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
    if "reasoning_content" in first:  # which comes before any text, so this is a turn of its own
        return history + completion
    begun = {key: value for key, value in last.items() if key != "weight"}
    whole = begun | first | {"content": last["content"] + first["content"]}
    return [*history[:-1], whole | {BEGUN: len(last["content"])}, *completion[1:]]


def with_system_prompt(messages: Messages, text: str | None) -> Messages:
    """Put a system message in front of a conversation that does not start with one."""
    if not text or not messages or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": text}, *messages]


def answering(calls: Sequence[Message], replies: Messages) -> Messages:
    """Give each tool result the id and name of its tool call. Unnamed results match by order."""
    unanswered = list(calls)
    named = []
    for reply in replies:
        if reply["role"] == "tool" and unanswered:
            call = call_of(reply, unanswered)
            unanswered.remove(call)
            reply = {"tool_call_id": call.get("id"), "name": call["function"]["name"]} | reply
        named.append(reply)
    return named


def call_of(result: Message, calls: Sequence[Message]) -> Message:
    """Return the tool call that a result answers: the one with its id, or else the first."""
    return next((call for call in calls if call.get("id") == result.get("tool_call_id")), calls[0])


def as_openai(message: Message) -> Message:
    """Return a message with its tool calls' arguments as JSON text, as OpenAI's API has them."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}
