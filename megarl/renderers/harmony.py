"""Parses turns in gpt-oss's harmony format, without vLLM's parser, which needs a download.

A turn is a series of messages. Each has a header, which names its channel and perhaps a tool.
"""

import json
import re
from typing import Any

CHANNEL = "<|channel|>"
BODY = "<|message|>"  # ends a header
NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")


def parse(text: str) -> tuple[str, list[dict[str, Any] | None]]:
    """Split a gpt-oss turn, already without its reasoning, into its plain text and its tool calls.

    Each call is a dict with a name and arguments, or None if it cannot be read.
    """
    content = ""
    calls: list[dict[str, Any] | None] = []
    for part in text.split(NEXT_MESSAGE):
        header, has_body, body = part.rpartition(BODY)
        if not has_body and CHANNEL in part:  # a limit has cut the turn inside a header
            continue
        recipient = _RECIPIENT.search(header)
        if recipient:
            calls.append(_call(recipient[1], body))
        else:
            content += body
    return content, calls


def text_so_far(text: str) -> str:
    """Return the plain text of a turn that may go on. Text counts once its header has ended."""
    messages = (part.partition(BODY) for part in text.split(NEXT_MESSAGE))
    return "".join(body for header, _, body in messages if not _RECIPIENT.search(header))


def _call(name: str, body: str) -> dict[str, Any] | None:
    try:
        arguments = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return {"name": name, "arguments": arguments} if isinstance(arguments, dict) else None
