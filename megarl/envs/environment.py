"""The rank's side of whatever answers the model: tools, an environment or an agent."""

import functools
import itertools
from concurrent.futures import Future
from typing import Any

from megarl.config import RolloutConfig
from megarl.envs import loading
from megarl.envs.replies import Reply
from megarl.renderers.messages import Message, Messages
from megarl.renderers.observations import MOST_CHARS_PER_TOKEN
from megarl.utils.user_code import Reference
from megarl.workers import background
from megarl.workers.failures import FailureRate
from megarl.workers.link import WorkerLink
from megarl.workers.pool import Workers

_MOST_GRACE_S = 30.0
_episode_numbers = itertools.count()


class Environment(Workers):
    """The worker processes. `given` takes the place of the function or class in the config."""

    def __init__(self, config: RolloutConfig, given: Reference | None = None) -> None:
        self._config, self.has_tools, self.is_agent = config, config.has_tools, bool(config.agent)
        load: Any
        if config.agent:
            key, load = "rollout.agent", functools.partial(loading.for_agent, given or config.agent)
        elif config.environment:
            key = "rollout.environment"
            load = functools.partial(loading.for_environment, given or config.environment)
        else:
            key = "rollout.tools" if config.tools else "rollout.mcp_servers"
            load = functools.partial(loading.ToolHost, config.tools, config.mcp_servers)
        timeout = config.tool_timeout_s, "rollout.tool_timeout_s"
        super().__init__(key, load, config.tool_workers, *timeout)
        self.grace_s = min(config.tool_timeout_s, _MOST_GRACE_S) if not self.has_tools else 0.0
        self._most_chars = MOST_CHARS_PER_TOKEN * config.max_observation_length
        outcome = "becomes a message to the model" if self.has_tools else "ends the episode"
        self.failure_rate = FailureRate(
            key, outcome, config.max_tool_failure_rate, "rollout.max_tool_failure_rate"
        )

    @property
    def is_class(self) -> bool:
        return bool(self._config.environment and self.description.get("is_class"))

    @property
    def is_stateful(self) -> bool:
        """Then it writes the prompt and gives the reward, and an episode stays in one process."""
        return self.is_agent or self.is_class

    async def process_for_episode(self) -> WorkerLink:
        return await self.lease(self._config.episode_workers)

    def ask_function(self, messages: Messages, extra_info: Any) -> Future[Reply]:
        """Ask for the reply to the last of `messages`, without waiting for it."""
        arguments = {"messages": messages, "extra_info": extra_info, "most_chars": self._most_chars}
        return self.submit_call(arguments, as_reply)

    def run_tools(self, calls: list[Message], example: str) -> Future[Reply]:
        """`example` shows a model how to write a call that could not be read."""
        error = {"role": "tool", "content": "Error: the tool crashed or took too long."}
        arguments = {"calls": calls, "example": example, "most_chars": self._most_chars}
        return self.submit_call(
            arguments, lambda r: r if isinstance(r, Reply) else Reply([error], failure=r)
        )

    def instance(self) -> "Instance":
        return Instance(self, self._most_chars)


class Instance:
    """One episode's instance of an environment class, which lives in a worker process."""

    def __init__(self, environment: Environment, most_chars: int) -> None:
        self._environment, self._most_chars = environment, most_chars
        self._number = next(_episode_numbers)
        self._link: WorkerLink | None = None

    def reset(self, row: dict[str, Any], prompt_limit: int) -> Future[Reply]:
        most_chars = MOST_CHARS_PER_TOKEN * prompt_limit
        return background.submit(self._reply("reset", row=row, most_chars=most_chars))

    def step(self, message: Message) -> Future[Reply]:
        return background.submit(self._reply("step", message=message, most_chars=self._most_chars))

    def save(self) -> Future[bytes | str]:
        """Its pickle, or as text why it has none."""
        return background.submit(self._call("save"))

    def restore(self, state: bytes) -> Future[str | None]:
        """As text why that failed."""
        return background.submit(self._call("restore", state=state))

    def close(self) -> Future[str | None]:
        """As text why that failed."""

        async def close() -> str | None:
            if self._link is None:
                return None
            try:
                was_lost = self._link.ended.done()  # which the call that met it has reported
                return None if was_lost else await self._call("close")
            finally:
                self._link.release()

        return background.submit(close())

    async def _reply(self, action: str, **arguments: Any) -> Reply:
        return as_reply(await self._call(action, **arguments))

    async def _call(self, action: str, **arguments: Any) -> Any:
        self._link = self._link or await self._environment.process_for_episode()
        arguments |= {"action": action, "episode": self._number}
        return await self._link.call(arguments, *self._environment.timeout)


def as_reply(result: Reply | str) -> Reply:
    return Reply(None, failure=result) if isinstance(result, str) else result
