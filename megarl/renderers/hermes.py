"""Writes and reads tool calls in the Hermes format: JSON between <tool_call> tags.

It is Qwen's own format, and the one for models whose template knows no tools. vLLM's parser for it
drops all of a turn's calls if one is malformed. Here each call stands alone, so that the model is
told which one it got wrong.
"""

import json
import re
from typing import Any

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
EXAMPLE = f'{OPEN}\n{{"name": NAME, "arguments": {{...}}}}\n{CLOSE}'


def is_shown_in(text: str) -> bool:
    """Return whether a text holds a tool call, or an example of one, in the Hermes format."""
    return bool(re.search(OPEN + r"\s*\{", text))


def written(calls: list[dict[str, Any]]) -> str:
    """Return a message's `tool_calls` as text in the Hermes format."""
    texts = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
    return "\n".join(f"{OPEN}\n{text}\n{CLOSE}" for text in texts)


def parse(text: str) -> tuple[str, list[dict[str, Any] | None]]:
    """Split a model's turn into the text before its first tool call, and its tool calls.

    Each call is a dict with a name and arguments, or None if it cannot be read.
    """
    content, *calls = text.split(OPEN)
    return content, [_read(call.lstrip()) for call in calls]


def _read(text: str) -> dict[str, Any] | None:
    try:
        request, end = json.JSONDecoder().raw_decode(text)
        name = request["name"]
        arguments = request.get("arguments") or request.get("parameters") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    is_whole = text[end:].lstrip().startswith(CLOSE)
    is_typed = isinstance(name, str) and isinstance(arguments, dict)
    return {"name": name, "arguments": arguments} if is_whole and is_typed else None
