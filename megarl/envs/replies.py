"""A worker process sends the rank a `Reply` for each call of a tool, an environment or an agent."""

import json
from dataclasses import dataclass, field
from typing import Any

from megarl import images
from megarl.renderers.messages import Messages, normalised
from megarl.utils.numbers import named_numbers, named_texts


@dataclass(frozen=True)
class Reply:
    """Holds the validated result of one call to a user's tool, environment or agent.

    Attributes:
        messages: for the model. None if there are none, or if they were too long to be sent.
        is_done: the episode is over.
        errors: the number of tool calls that were malformed or raised.
        failure: why the code gave no answer.
        is_own_fault: that failure cannot have come from a limit on the episode.
        mistake: a misuse of the API, such as Gym's keys, which ends the run.
        extras: further numbers, for the metrics.
        texts: what an agent said beside its reward, for the run's record.
        tools: after `reset`, the instance's own tool schemas.
    """

    messages: Messages | None = None
    is_done: bool = False
    errors: int = 0
    failure: str | None = None
    mistake: str | None = None
    reward: float = 0.0
    extras: dict[str, float] = field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    is_own_fault: bool = False
    texts: dict[str, str] = field(default_factory=dict)


def final_reply(result: Any) -> Reply | str:
    """Read the reward that an agent has returned, or say why it is none."""
    numbers = named_numbers(result)
    if isinstance(numbers, str):
        return numbers
    reward = numbers.pop("score")
    return Reply(is_done=True, reward=reward, extras=numbers, texts=named_texts(result))


def as_reply(result: Reply | str) -> Reply:
    """Convert a worker process's result to a `Reply`. A plain string is an error message."""
    return Reply(failure=result) if isinstance(result, str) else result


def sendable(messages: Messages, most_chars: int) -> Messages | None:
    """Return messages after a round trip through JSON, or None if their text is too long."""
    if sum(len(message["content"]) for message in messages) > most_chars:
        return None
    plain: Messages = json.loads(json.dumps(messages))
    return plain


def checked_messages(result: Any) -> Messages:
    """Read what the user's code returned as a list of messages, or raise a ValueError."""
    return normalised(list(result) if isinstance(result, tuple) else result, images.copy_of)
