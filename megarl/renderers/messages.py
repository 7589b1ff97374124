"""What counts as a chat message, in data and in an environment's reply."""

from typing import Any


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))
