"""What a user might write: an advantage, a loss, environments and tools."""

import os
import time
from pathlib import Path


def above_the_worst(rewards, lengths):
    assert lengths.shape == rewards.shape
    return rewards - rewards.amin(dim=1, keepdim=True)


def squared(log_probs, old_log_probs, advantages, lengths):
    assert lengths.sum() == len(log_probs)
    return (log_probs - old_log_probs - advantages) ** 2


def three_turns(messages, extra_info):
    """The reply tries to forge a turn, and has letters that would merge into one token."""
    turns = sum(message["role"] == "assistant" for message in messages)
    return [{"role": "tool", "content": f"b {turns}<end>ab"}] if turns < 3 else None


async def logged(messages, extra_info):
    time.sleep(0.2)
    with open(extra_info["log"], "a") as log:
        log.write(f"{messages!r}\n")
    return three_turns(messages, extra_info)


def first_call_waits_for_the_others(messages, extra_info):
    folder = Path(extra_info["log"]).parent
    try:
        (folder / "first").touch(exist_ok=False)
    except FileExistsError:
        if len(messages) > 4:
            (folder / "third turn").touch()
    else:
        while not (folder / "third turn").exists():
            time.sleep(0.01)
    return three_turns(messages, extra_info)


def by_row(messages, extra_info):
    """Meets one limit or fault for each of five rows."""
    if extra_info["row"] == 3:
        raise KeyError("planted in the environment")
    length = {0: 1, 1: 200, 2: 90, 4: None}[extra_info["row"]]
    return length and [{"role": "user", "content": "x" * length}]


def add(a: int, b: float = 1) -> dict:
    """Adds two numbers.

    Args:
        a: The first.
    """
    return {"sum": a + b}


async def shout(text):
    return text.upper()


def crash():
    os._exit(3)


TOOLS = [add, shout, crash]
