"""Lets a user's function serve as the environment, by replying to each of the model's turns."""

from concurrent.futures import Future
from typing import Any

from megarl.envs.base import Environment
from megarl.envs.play import EpisodeFailed, Play
from megarl.envs.replies import Reply, as_reply
from megarl.renderers.messages import Messages


class FunctionEnvironment(Environment):
    """The function in `rollout.environment` replies to each turn, until it returns None."""

    async def play(self, play: Play) -> None:
        while True:
            await play.turn()
            turn = play.raw_turn()
            reply = await play.wait(self.ask(play.conversation(turn), play.row.extra_info))
            if reply.failure:
                raise EpisodeFailed(reply.failure)
            if reply.is_done:
                return
            play.observe(turn, reply.messages)

    def ask(self, messages: Messages, extra_info: Any) -> Future[Reply]:
        """Have a worker process call the user's function with the conversation so far."""
        assert self.workers
        arguments = {
            "messages": messages,
            "extra_info": extra_info,
            "most_chars": self.most_reply_chars,
        }
        return self.workers.submit_call(arguments, as_reply)
