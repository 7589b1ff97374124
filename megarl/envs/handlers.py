"""The environment's side inside a worker process.

A handler returns the reply's messages, or None to end the episode, and how many tool calls failed.
"""

import json
from typing import Any

from megarl.envs import tools
from megarl.renderers.messages import is_message
from megarl.utils.user_code import Reference, call, load_function
from megarl.utils.worker_process import Handler


def for_function(reference: Reference) -> Handler:
    function = load_function("rollout.environment", reference, ("messages", "extra_info"))

    def handle(**arguments: Any) -> Any:
        result = call(function, **arguments)
        if result is None or (isinstance(result, list) and all(map(is_message, result))):
            return json.loads(json.dumps(result)), 0  # as a checkpoint would give it back
        return f"it returned {result!r:.200}, not None or a list of messages with role and content"

    return handle


def for_tools(references: list[str]) -> Handler:
    by_name = tools.load(references)
    return lambda messages, **_: tools.answer(by_name, messages[-1]["content"])
