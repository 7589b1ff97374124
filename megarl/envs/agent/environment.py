"""Lets a user's agent program run the episodes, by calling the policy as often as it likes."""

import asyncio
import functools
from typing import TYPE_CHECKING

from megarl.envs import loading
from megarl.envs.agent.endpoint import Endpoint
from megarl.envs.agent.session import Agent, Session
from megarl.envs.base import OPEN_EPISODES, Environment, Setup
from megarl.envs.play import RESTARTED, EpisodeFailed, LimitReached, Play
from megarl.envs.replies import Reply, as_reply
from megarl.workers import background
from megarl.workers.pool import Workers

if TYPE_CHECKING:
    from megarl.data.stream import Prompts


class AgentEnvironment(Environment):
    """The function in `rollout.agent` runs once for each episode, and returns its reward."""

    writes_prompt = True
    gives_reward = True
    may_fork = True
    most_open_episodes = OPEN_EPISODES
    counted = (
        "tools/failures",
        RESTARTED,
        "agent/refused_calls",
        "agent/undelivered_replies",
        "agent/late_calls",
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, self.open_workers(setup))
        self._endpoint = Endpoint(setup.model_name, setup.speaks, self.late_events)

    @staticmethod
    def open_workers(setup: Setup) -> Workers:
        assert setup.config.agent
        load = functools.partial(loading.for_agent, reference=setup.given or setup.config.agent)
        return setup.workers("agent", load, cleans_up=True)

    async def play(self, play: Play) -> str | None:
        session = Session(play, self.setup)
        reply = await self.run_agent(play, session)
        play.tally.counts.update(session.counts)
        session.history.write_into(play.episode)

        has_replies = bool(session.history.sequences)
        if reply.failure and session.limit_met and has_replies and not reply.is_own_fault:
            raise LimitReached(session.limit_met)  # the limit's error is no fault of the agent
        if reply.failure:
            raise EpisodeFailed(reply.failure)
        play.episode.final_reward = reply.reward
        play.episode.extras = reply.extras
        play.episode.texts = reply.texts
        return session.limit_met or ("length" if session.has_cut_reply else "stop")

    async def run_agent(self, play: Play, session: Session) -> Reply:
        """Run the agent in a worker process, and return its reward or its failure."""
        assert self.workers
        config = self.setup.config
        link = await play.wait(background.submit(self.workers.lease(config.episode_workers)))

        async def call(url: str) -> Reply:
            return as_reply(await link.call({"row": play.row.record, "base_url": url}, None, ""))

        def agent(url: str) -> asyncio.Task[Reply]:
            task = asyncio.create_task(call(url))
            task.add_done_callback(lambda _: link.release())
            return task

        return await self.serve(play, session, agent)

    async def serve(self, play: Play, session: Session, agent: Agent) -> Reply:
        """Start an agent and answer its calls, until it ends or has been idle for too long."""
        result = self._endpoint.run(session, agent)
        while not result.done():
            earlier_calls = self._endpoint.calls
            await play.wait_while_active(result, self.setup.config.tool_timeout_s)
            # Until its first call it may be in a queue of the user's, as long as that moves.
            is_queued = not session.has_called and self._endpoint.calls > earlier_calls
            if not (result.done() or is_queued):
                background.submit(session.stop_agent())
        reply = result.result()
        if not (reply.failure or session.history.sequences):
            return Reply(failure="it ended without having received a reply from the model")
        return reply

    @property
    def fingerprint(self) -> str:
        assert self.workers
        return str(self.workers.description["fingerprint"])

    def reads_calls(self, prompts: "Prompts | None") -> bool:
        return True

    def close(self) -> None:
        super().close()
        self._endpoint.close()
