"""Loads `rollout.environment`, `rollout.agent` or the tools inside a worker process."""

import inspect
from typing import Any

from megarl.envs import tools
from megarl.envs.hosts import AgentHost, InstanceHost
from megarl.envs.replies import Reply, checked_messages
from megarl.utils.user_code import Reference, call, load_function, load_object
from megarl.workers.process import Handler


def for_environment(reference: Reference) -> Handler:
    found = load_object("rollout.environment", reference)
    if inspect.isclass(found):
        return InstanceHost(found)
    function = load_function("rollout.environment", reference, ("messages", "extra_info"))

    def handle(most_chars: int, **arguments: Any) -> Reply | str:
        if (result := call(function, **arguments)) is None:
            return Reply(None)
        try:
            return Reply.of(checked_messages(result), most_chars)
        except ValueError as error:
            return f"it returned {result!r:.200}, not None or a list of messages: {error}"

    return handle


def for_agent(reference: Reference) -> Handler:
    return AgentHost(load_object("rollout.agent", reference))


class ToolHost:
    """Runs the calls of one turn."""

    def __init__(self, references: list[str], servers: list[str]) -> None:
        self._tools, self.description = tools.load(references), {"schemas": list[Any]()}
        if servers:
            from megarl.envs import mcp

            self._connections, self.description["schemas"] = call(
                mcp.connect, commands=servers, tools=self._tools
            )

    def __call__(self, calls: list[dict[str, Any]], example: str, most_chars: int) -> Reply:
        messages, errors = tools.answer(self._tools, calls, example)
        return Reply.of(messages, most_chars, errors=errors)
