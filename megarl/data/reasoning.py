"""Adds the text of an SFT row's separate reasoning column to that row's answer."""

import re

from megarl.data.columns import Record
from megarl.renderers.messages import BEGUN, REASONING_KEYS, Messages, is_trained

_KEYS = (
    *REASONING_KEYS,
    *("think", "thought", "thoughts", "cot", "complex_cot", "long_cot", "chain_of_thought"),
    *("reasoning_trace", "thinking_trace", "thinking_process", "reasoning_process"),
)
_TAGGED = re.compile(r"\s*<think>(.*)</think>\s*", re.DOTALL)


def with_reasoning(messages: Messages, record: Record) -> Messages:
    """Return a demonstration whose answer has the record's reasoning, if it has any.

    Raises:
        ValueError: the record does not say which answer its reasoning leads to.
    """
    key = next((key for key in _KEYS if _is_reasoning(record.peek(key))), None)
    trained = [index for index in range(len(messages)) if is_trained(messages, index)]
    if key is None or not trained:
        return messages
    text = record.get(key)
    tagged = _TAGGED.fullmatch(text)
    text = (tagged[1] if tagged else text).strip()
    held = (f"{m.get('reasoning_content', '')} {m['content']}" for m in messages)
    if " ".join(text.split()) in " ".join(" ".join(held).split()):
        return messages
    answer = messages[trained[-1]]
    has_own = "reasoning_content" in answer or "</think>" in answer["content"]
    # The answers in Alpaca's `history` are trained too, but its columns are about the last one.
    is_last_meant = len(trained) == 1 or "history" in record.read_columns
    if has_own or BEGUN in answer or not is_last_meant:
        raise ValueError(
            f"the column {key} would not be trained, since the row has several answers, a begun "
            "one, or other reasoning. Move it into its message as reasoning_content, or give "
            "the column another name."
        )
    messages = list(messages)
    messages[trained[-1]] = answer | {"reasoning_content": text}
    return messages


def _is_reasoning(cell: object) -> bool:
    """Tell reasoning from a setting of one word, such as Nemotron's `reasoning: on`."""
    return isinstance(cell, str) and not re.fullmatch(r"\s*[A-Za-z0-9_/-]*\s*", cell)
