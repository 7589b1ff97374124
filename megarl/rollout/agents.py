"""Episodes of an agent. Its calls reach the step loop here, as requests like any other."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from megarl.data.prompts import Prompts
from megarl.envs.agent.session import Call, Limits, Outcome, Session
from megarl.rollout.episodes import EpisodeRunner, Task
from megarl.rollout.replica import Request
from megarl.rollout.sampling import Sampling
from megarl.types import Episode, EpisodeId
from megarl.workers import background

if TYPE_CHECKING:
    from megarl.envs.agent.endpoint import Endpoint

_TICK_S = 0.1


@dataclass
class _Running:
    """The main thread's view of a session."""

    session: Session
    calls: list[Call] = field(default_factory=list)  # all so far
    open: dict[Call, str] = field(default_factory=dict)  # unanswered, with their latest request
    idle_s: float = 0.0  # of rollouts, since it last waited for the model


class AgentRunner(EpisodeRunner):
    counted = (
        *("tools/failures", "partial/restarted_episodes"),
        *("agent/refused_calls", "agent/undelivered_replies", "agent/late_calls"),
    )

    def __init__(
        self, prompts: Prompts, task: Task, sampling: Sampling, endpoint: "Endpoint"
    ) -> None:
        super().__init__(prompts, task, sampling)
        self._endpoint, self._running = endpoint, dict[EpisodeId, _Running]()
        self._ticked, self._has_new_calls = time.monotonic(), False

    def begin(self, version: int, episodes_per_step: int) -> None:
        super().begin(version, episodes_per_step)
        self._ticked = time.monotonic()

    def collect(self, wait_s: float | None) -> None:
        while wait_s is None and any(map(self._is_thinking, self._running.values())):
            time.sleep(0.001)
            self._end_hung_agents()
        self._end_hung_agents()
        super().collect(wait_s)
        while self._endpoint.late_calls:
            self.counts["agent/late_calls"] += self._endpoint.late_calls.pop()

    def prepare_save(self) -> None:
        """An agent that has ended is saved. A running one cannot be, and starts again."""
        for id, running in list(self._running.items()):
            if running.session.outcome.done():
                self._end(id, running.session.outcome.result())

    def resume(self) -> None:
        super().resume()
        for id in (id for group in self.groups for id in self._ids(group)):
            if self._episode(id).finish is None:
                self._restart(id)

    def _end_hung_agents(self) -> None:
        """Their clock stands during updates, in which they may wait for each other."""
        if (passed := time.monotonic() - self._ticked) < _TICK_S:
            return
        for running in self._running.values():
            # Until its first call it may be in a queue of the user's, as long as that moves.
            is_queued = not running.session.has_started or (
                self._has_new_calls and not running.calls
            )
            is_idle = self._is_thinking(running) and not is_queued
            running.idle_s = running.idle_s + passed if is_idle else 0.0
            if running.idle_s > self._endpoint.environment.timeout[0]:
                background.submit(running.session.time_out())
        self._ticked, self._has_new_calls = time.monotonic(), False

    @staticmethod
    def _is_thinking(running: _Running) -> bool:
        """Whether the agent's own code is at work, and not waiting for the model."""
        session = running.session
        return not (running.open or session.inbox or session.outcome.done())

    @property
    def _expects_news(self) -> bool:
        return bool(self._waiting or self._running)

    def _is_busy(self, id: EpisodeId) -> bool:
        # With open calls and no request, the step's token budget holds it.
        return super()._is_busy(id) or (id in self._running and not self._running[id].open)

    def _play(self, id: EpisodeId, episode: Episode) -> None:
        if id not in self._running:
            sampling, wake = self.sampling, partial(self._arrived.put, id)
            limits = Limits(sampling.max_turns, sampling.response_limit, sampling.total_limit)
            session = self._endpoint.open(self.prompts.row(id[0]).columns, limits, wake)
            self._running[id] = _Running(session)
        running = self._running[id]
        if running.session.outcome.done():
            self._end(id, running.session.outcome.result())
            return
        while running.session.inbox:
            running.calls.append(call := running.session.inbox.popleft())
            running.open[call], running.idle_s, self._has_new_calls = "", 0.0, True
        for call in list(running.open):
            self._serve(id, running, call)

    def _serve(self, id: EpisodeId, running: _Running, call: Call) -> None:
        turn, sampling = call.turn, self._sampling_of(call)
        if call.done.cancelled():  # the client has gone
            self._cancel(running.open.pop(call))
        elif running.open[call] in self._by_request:
            return
        elif (has_ended := sampling.has_ended_turn(id, turn, self.task.renderer.decode)) or (
            turn.sampled >= call.max_tokens
        ):
            del running.open[call]
            if call.done.set_running_or_notify_cancel():
                call.done.set_result("stop" if has_ended else "length")
        else:
            turns = (each.turn for each in running.calls)
            if (allowed := self._within_budget(id, call.max_tokens - turn.sampled, turns)) > 0:
                running.open[call] = self._request(id, turn, partial(self._ask, id, call, allowed))

    def _sampling_of(self, call: Call) -> Sampling:
        return replace(self.sampling, stop=(*self.sampling.stop, *call.request.stop))

    def _ask(self, id: EpisodeId, call: Call, max_tokens: int) -> Request:
        # The call's number is in the seed, or a retry would sample the same answer.
        sampling = self._sampling_of(call)
        seed = hash((sampling.seed, call.number))
        return replace(sampling, seed=seed).request(id, call.turn, max_tokens)

    def _cancel(self, request_id: str) -> None:
        if request_id in self._by_request:
            self._forget(request_id)
            unsent = [request for request in self._requests if request.id != request_id]
            self._cancelled += [request_id] * (len(unsent) == len(self._requests))
            self._requests = unsent

    def _end(self, id: EpisodeId, outcome: Outcome) -> None:
        for request_id in self._running.pop(id).open.values():
            self._cancel(request_id)
        episode, assembled = self._episode(id), outcome.episode
        assembled.sequences = assembled.sequences or episode.sequences
        vars(episode).update(vars(assembled))
        self.counts.update(outcome.counts)
        self.counts["tools/failures"] += outcome.failure is not None
        self._endpoint.environment.failure_rate.record(outcome.failure, self._episodes_per_step)
