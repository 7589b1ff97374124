"""Reads tool calls in the forms that data sets and clients write them in."""

import json
from typing import Any

from megarl.renderers import hermes

Call = dict[str, Any]  # {"id": ..., "type": "function", "function": {"name": ..., "arguments": {}}}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_DESCRIBING_KEYS = ("name", "id", "call_id", "type", "index", "description")


def from_json(value: Any) -> Any:
    """Return the value that a JSON text stands for, and any other input unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def read_calls(value: Any) -> list[Call]:
    """Return tool calls in OpenAI's form, with dicts as arguments.

    Args:
        value: One call or a list of them, as Python values or as JSON text.
    """
    calls = from_json(value)
    if not calls:
        return []
    if isinstance(calls, dict):
        calls = [calls]
    if not isinstance(calls, list):
        raise ValueError(f"tool calls must be a list of objects, not {calls!r:.60}")
    return [_read_call(from_json(call)) for call in calls]


def text_and_calls(content: Any) -> tuple[str, list[Call]]:
    """Split the content of a message whose role is `tool_call` into its words and its calls."""
    parsed = from_json(content)
    if not isinstance(parsed, str) or hermes.OPEN not in parsed:
        return "", read_calls(parsed)
    text, calls = hermes.parse(parsed)
    if None in calls:
        raise ValueError(f"a tool call is not a JSON object with a name: {content!r:.60}")
    return text.strip(), read_calls(calls)


def _read_call(call: Any) -> Call:
    function = from_json(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a function with a name, not {call!r:.60}")
    result = {
        "type": "function",
        "function": {"name": function["name"], "arguments": _arguments(function)},
    }
    call_id = call.get("call_id") or call.get("id")
    if call_id:
        return {"id": call_id} | result
    return result


def _arguments(function: dict[str, Any]) -> Any:
    for key in _ARGUMENT_KEYS:
        if function.get(key):
            return from_json(function[key])
    has_no_key = not any(key in function for key in _ARGUMENT_KEYS)
    unread = [key for key, value in function.items() if value and key not in _DESCRIBING_KEYS]
    if has_no_key and unread:
        raise ValueError(
            f"the call of {function['name']!r:.60} has the key {unread[0]!r:.30} but no "
            "`arguments`. Put its arguments there"
        )
    return {}
