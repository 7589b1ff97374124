"""Asks the environment, or the tools, for the reply to a model's turn."""

import functools
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from megarl.config import RolloutConfig
from megarl.envs import handlers
from megarl.utils.failures import FailureRate
from megarl.utils.user_code import Reference
from megarl.utils.workers import Workers

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Reply:
    messages: Messages | None  # None ends the episode
    errors: int = 0  # tool calls that were malformed or raised
    failure: str | None = None


class Environment(Workers):
    """The environment's worker processes. `function` takes the place of `config.environment`."""

    def __init__(self, config: RolloutConfig, function: Reference | None = None) -> None:
        self._has_tools = bool(config.tools)
        if config.environment:
            load = functools.partial(handlers.for_function, function or config.environment)
        else:
            load = functools.partial(handlers.for_tools, config.tools)
        super().__init__(
            "rollout.tools" if config.tools else "rollout.environment",
            load,
            config.tool_workers,
            config.tool_timeout_s,
            "rollout.tool_timeout_s",
        )
        outcome = "becomes a message to the model" if config.tools else "ends the episode"
        self.failure_rate = FailureRate(
            self.key, outcome, config.max_tool_failure_rate, "rollout.max_tool_failure_rate"
        )

    def submit(self, messages: Messages, extra_info: Any) -> Future[Reply]:
        """Ask for the reply to the last of `messages`, without waiting for it."""
        return self._submit({"messages": messages, "extra_info": extra_info}, self._reply)

    def _reply(self, result: tuple[Messages | None, int] | str) -> Reply:
        if not isinstance(result, str):
            return Reply(*result)
        told = [{"role": "tool", "content": "Error: the tool crashed or took too long."}]
        return Reply(told if self._has_tools else None, failure=result)
