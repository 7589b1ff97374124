"""The model can call plain functions and the tools of MCP servers, and read their results."""

import functools
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from megarl.envs import loading, tools
from megarl.envs.base import Environment, Setup
from megarl.envs.play import Play
from megarl.envs.replies import Reply
from megarl.renderers.messages import Message
from megarl.renderers.pictures import without_images

if TYPE_CHECKING:
    from megarl.data.stream import Prompts


class ToolUse(Environment):
    """Each tool call in a turn gets its result, and a turn without a call ends the episode."""

    failure_outcome = "becomes a message to the model"

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        load = functools.partial(
            loading.ToolHost, references=config.tools, servers=config.mcp_servers
        )
        name = "tools" if config.tools else "mcp_servers"
        super().__init__(setup, setup.workers(name, load, cleans_up=False))

    async def play(self, play: Play) -> None:
        while True:
            await play.turn()
            calls = play.parsed_turn().calls
            if not calls:
                return
            reply = await play.wait(self.run_calls(calls, play.parser.example))
            play.tally.counts["tools/errors"] += reply.errors
            play.record_outcome(reply.failure)
            results = reply.messages
            if results and not play.task.renderer.reads_images:
                results = [without_images(result, "[image]") for result in results]
            play.observe(play.raw_turn(), results, calls)

    def run_calls(self, calls: list[Message], example: str) -> Future[Reply]:
        """Execute the tool calls of one model turn in a worker process.

        Args:
            example: shows the model how to write a call, if one of its own was unreadable.
        """

        def read(result: Reply | str) -> Reply:
            if isinstance(result, Reply):
                return result
            error = {"role": "tool", "content": "Error: the tool crashed or took too long."}
            return Reply([error], failure=result)

        assert self.workers
        arguments = {"calls": calls, "example": example, "most_chars": self.most_reply_chars}
        return self.workers.submit_call(arguments, read)

    @functools.cached_property
    def tool_schemas(self) -> list[dict[str, Any]]:
        config = self.setup.config
        functions = tools.load(config.tools, self.key)
        schemas = [tools.schema(function, self.key) for function in functions.values()]
        if config.mcp_servers:
            assert self.workers
            schemas += self.workers.description["schemas"]
        return schemas

    def reads_calls(self, prompts: "Prompts | None") -> bool:
        return True
