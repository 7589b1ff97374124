"""What an environment, a tool or an agent's end sends back to the rank."""

import json
from dataclasses import dataclass, field
from typing import Any

from megarl import images
from megarl.renderers.messages import Messages, normalised


@dataclass(frozen=True)
class Reply:
    messages: Messages | None  # None ends the episode
    errors: int = 0  # tool calls that were malformed or raised
    failure: str | None = None
    is_too_long: bool = False  # so long that the messages were not even sent
    reward: float = 0.0
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, for the metrics
    tools: list[dict[str, Any]] | None = None  # after `reset`: the instance's own schemas

    @classmethod
    def of(cls, messages: Messages, most_chars: int, **rest: Any) -> "Reply":
        if sum(len(message["content"]) for message in messages) > most_chars:
            return cls([], is_too_long=True, **rest)
        return cls(json.loads(json.dumps(messages)), **rest)  # as a checkpoint would give it back


def checked_messages(result: Any) -> Messages:
    """Raises a ValueError that says what is wrong."""
    return normalised(list(result) if isinstance(result, tuple) else result, images.copy_of)
