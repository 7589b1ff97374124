"""What counts as a chat message, in data and in an environment's reply."""

from typing import Any


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def is_trained(messages: list[dict[str, Any]], index: int) -> bool:
    """SFT trains the assistant's turns, but not an opening one or one with OpenAI's `weight: 0`."""
    message = messages[index]
    return index > 0 and message["role"] == "assistant" and message.get("weight") != 0
