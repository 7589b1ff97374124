"""Runs a function as the agent, in a thread of the test, on the real endpoint."""

import asyncio
import threading
from dataclasses import dataclass, field, replace

from megarl.envs.agent.endpoint import Endpoint
from megarl.envs.agent.session import Session
from megarl.envs.base import Environment
from megarl.envs.replies import Reply
from megarl.rollout.replica import Delta
from tests.support.playing import Stage, episodes_of
from tests.support.templates import bracketed


class _ThreadAgent(Environment):
    writes_prompt = gives_reward = may_fork = True

    def __init__(self, setup, function):
        super().__init__(setup)
        self.function = function
        self.endpoint = Endpoint("policy", True, self.late_events)

    async def play(self, play):
        async def agent(url):
            await asyncio.to_thread(self.function, url)
            return Reply()

        session = Session(play, self.setup)
        result = self.endpoint.run(session, agent)
        await play.wait_while_active(result, 50)
        result.result(0)
        play.tally.counts.update(session.counts)
        session.history.write_into(play.episode)
        play.episode.final_reward = 0.0

    def close(self):
        self.endpoint.close()


@dataclass
class CallingStage(Stage):
    """Its engine streams. A request waits after `held_after` tokens, until `goes_on` is set."""

    held_after: int | None = None
    goes_on: threading.Event = field(default_factory=threading.Event)
    streamed: dict = field(default_factory=dict)  # the numbers of tokens, by request id

    def run_agent(self, function, **keys):
        """Play one episode. Returns its sequences as text, with trained turns between ⟦ and ⟧."""
        keys = {"n": 1, "max_response_length": 2000, "max_total_length": 4000} | keys
        task = self.task([{"prompt": "unused"}], **keys)
        environment = _ThreadAgent(task.environment.setup, function)
        self.opened.append(environment)
        sampling = replace(task.sampling, max_turns=keys.get("max_turns", 99))
        self.runner = self.play(replace(task, environment=environment, sampling=sampling))
        (self.episode,) = episodes_of(self.runner)
        return [bracketed(self.renderer, sequence) for sequence in self.episode.sequences]

    def _step(self):
        deltas = []
        for id, (request, left, new) in list(self.decoding.items()):
            count = self.streamed.get(id, 0)
            if count == self.held_after and not self.goes_on.wait(0.01):
                continue
            self.streamed[id] = count + 1
            new.append(left.pop(0))
            finish = "stop" if not left else "length" if count + 1 == request.max_tokens else None
            if finish:
                del self.decoding[id]
            if finish or request.streams:
                deltas.append(Delta(id, list(new), [0.0] * len(new), finish, 0))
                new.clear()
        return deltas
