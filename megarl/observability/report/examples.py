"""Chooses the answers of a run's examples.jsonl that fit into the report."""

import json
from typing import Any

from megarl.observability.report.runs import Run
from megarl.observability.report.text import shortened
from megarl.types import DEFAULT_TASK

Example = dict[str, Any]
_LONGEST_TEXT = 8000


def example_groups(run: Run, room: int) -> dict[tuple[int, str], list[Example]]:
    """Return a run's example answers by step and task. The task is empty in a run without any.

    Args:
        room: in characters. Every second step is left out until the rest fit, but never the last.
    """
    examples = [_shortened(example) for example in run.examples]
    sizes: dict[int, int] = {}
    for example in examples:
        sizes[example["step"]] = sizes.get(example["step"], 0) + len(json.dumps(example))
    steps = sorted(sizes, reverse=True)
    while len(steps) > 1 and sum(sizes[step] for step in steps) > room:
        steps = steps[::2]

    groups: dict[tuple[int, str], list[Example]] = {}
    for example in examples:
        if example["step"] in steps:
            task = str(example.get("task", DEFAULT_TASK))
            key = (example["step"], "" if task == DEFAULT_TASK else task)
            groups.setdefault(key, []).append(example)
    return groups


def _shortened(example: Example) -> Example:
    """Return an example with only the texts that the page shows, each of a bounded length."""
    conversations = example.get("conversations")
    if not conversations:
        texts = {name: str(example.get(name, "")) for name in ("prompt", "response")}
        return example | {name: shortened(text, _LONGEST_TEXT) for name, text in texts.items()}
    limit = max(4 * _LONGEST_TEXT // sum(map(len, conversations)), 200)
    conversations = [
        [part | {"text": shortened(part["text"], limit)} for part in parts]
        for parts in conversations
    ]
    return example | {"prompt": "", "response": "", "conversations": conversations}
