"""Loads `rollout.environment`, `rollout.agent` or the user's tools in a worker process.

Each loader first takes the config key, for its messages.
"""

import inspect
from typing import Any

from megarl.envs import tools
from megarl.envs.fingerprint import code_fingerprint
from megarl.envs.hosts import AgentHost, InstanceHost
from megarl.envs.replies import Reply, checked_messages, sendable
from megarl.utils.user_code import Reference, call, load_function, load_object
from megarl.workers.process import Handler


def for_environment(key: str, reference: Reference) -> Handler:
    """Load a user's environment class or function, and return the worker's request handler."""
    found = load_object(key, reference)
    if inspect.isclass(found):
        return InstanceHost(key, found, code_fingerprint(found))
    function = load_function(key, reference, ("messages", "extra_info"))

    def handle(most_chars: int, **arguments: Any) -> Reply | str:
        result = call(function, **arguments)
        if result is None:
            return Reply(is_done=True)
        try:
            return Reply(sendable(checked_messages(result), most_chars))
        except ValueError as error:
            return f"it returned {result!r:.200}, not None or a list of messages: {error}"

    return handle


def for_agent(key: str, reference: Reference) -> Handler:
    """Load a user's agent, and return the worker's handler that runs it once for each episode."""
    agent = load_object(key, reference)
    return AgentHost(key, agent, code_fingerprint(agent))


class ToolHost:
    """Runs each turn's tool calls in a worker process, on the user's functions and MCP servers."""

    def __init__(self, key: str, references: list[str], servers: list[str]) -> None:
        self._tools = tools.load(references, key)
        schemas = []
        if servers:
            from megarl.envs import mcp

            servers_key = f"{key.rpartition('.')[0]}.mcp_servers"
            self._connections, schemas = call(
                mcp.connect, key=servers_key, commands=servers, tools=self._tools
            )
        self.description = {"schemas": schemas}

    def __call__(self, calls: list[dict[str, Any]], example: str, most_chars: int) -> Reply:
        messages, errors = tools.answer(self._tools, calls, example)
        return Reply(sendable(messages, most_chars), errors=errors)
