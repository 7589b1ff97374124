"""Runs the episodes of one engine replica: each is given its next tokens, reply or score.

The `loss_mask` is made here, through `Sequence.extend`: `absorb` appends sampled tokens, which are
trained, and `_observe` appends an environment's tokens, which are not.
"""

import concurrent.futures
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from megarl.data.prompts import Prompts
from megarl.envs.environment import Environment, Reply
from megarl.renderers.chat import Renderer
from megarl.renderers.observations import ObservationEncoder
from megarl.rewards.scorer import Scorer
from megarl.rollout.replica import Delta, Request
from megarl.rollout.sampling import Sampling
from megarl.rollout.scheduler import Event, State
from megarl.types import NOT_SAMPLED, Episode, EpisodeId, Group, Score, Sequence


@dataclass(frozen=True)
class Task:
    """What answers the model: a reward, and between its turns perhaps an environment.

    Without a scorer every episode scores 0.
    """

    renderer: Renderer
    scorer: Scorer | None
    environment: Environment | None = None
    observations: ObservationEncoder | None = None

    @property
    def workers(self) -> list[Scorer | Environment]:
        return [workers for workers in (self.scorer, self.environment) if workers]

    @property
    def reward_seconds(self) -> float:
        return self.scorer.seconds if self.scorer else 0.0


class EpisodeRunner:
    """Holds the groups of one replica, on its leader. The step loop (loop.py) drives it."""

    def __init__(self, prompts: Prompts, task: Task, sampling: Sampling) -> None:
        self.prompts, self.task, self.sampling = prompts, task, sampling
        self.groups: dict[int, Group] = {}
        self.counts: Counter[str] = Counter()  # of this step
        self.scores: list[float] = []  # likewise, whatever becomes of their groups
        self._decoding: set[EpisodeId] = set()
        self._by_request: dict[str, tuple[EpisodeId, Sequence]] = {}
        self._waiting: dict[EpisodeId, Future[Any]] = {}  # for a score or a reply
        self._arrived: SimpleQueue[EpisodeId] = SimpleQueue()
        self._prefill: dict[str, int] = {}  # prompt lengths of continuations not yet started
        self._requests: list[Request] = []
        self._events: list[Event] = []
        self._unreported: dict[int, bool] = {}  # groups, and whether the token budget caps them
        self._version = self._episodes_per_step = 0

    def begin(self, version: int, episodes_per_step: int) -> None:
        """Open a rollout, whose tokens will carry this policy version."""
        self._version, self._episodes_per_step = version, episodes_per_step
        # A group that finished too late for the last rollout is reported again when it is started.
        self._events, self._unreported, self.counts, self.scores = [], {}, Counter(), []

    @property
    def is_decoding(self) -> bool:
        return bool(self._decoding)

    def start(self, group_id: int, capped: bool) -> None:
        """Begin a new group, or go on with a carried one."""
        if group_id not in self.groups:
            prompt = self.prompts.tokens(group_id)
            episodes = [Episode.from_prompt(prompt) for _ in range(self.sampling.n)]
            self.groups[group_id] = Group(group_id, episodes)
        self._unreported[group_id] = capped
        for id in self._ids(group_id):
            self._advance(id)
        self._report_if_idle(group_id)

    def take_requests(self) -> list[Request]:
        requests, self._requests = self._requests, []
        return requests

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def absorb(self, deltas: Iterable[Delta]) -> None:
        """Append the engine's new tokens. They come when a request ends, or at a drain."""
        for delta in deltas:
            id, sequence = self._by_request[delta.id]
            sequence.extend(delta.tokens, delta.logprobs, self._version)
            if delta.id in self._prefill:
                self.counts["reprefill"] += self._prefill.pop(delta.id) - delta.cached_tokens
            if delta.finish is not None:
                del self._by_request[delta.id]
                self._decoding.remove(id)
                self._advance(id)
                self._report_if_idle(id[0])

    def collect(self, wait_s: float | None) -> None:
        """Take in scores and replies. Waits that long for one, or with None for all."""
        if wait_s is None:
            concurrent.futures.wait(self._waiting.values())
        arrived = list(self._arrivals(wait_s or 0))
        for id in sorted(self._waiting) if wait_s is None else arrived:
            if id in self._waiting and self._waiting[id].done():
                self._receive(id)
                self._advance(id)
                self._report_if_idle(id[0])

    def await_replies(self) -> None:
        """Between rollouts: let the environment's running calls end, and keep what they say."""
        for id in [id for id in self._waiting if self._episode(id).finish is None]:
            self._receive(id)

    def release(self) -> list[str]:
        """Forget the requests in the engine, and return their ids. Episodes keep every token."""
        request_ids = list(self._by_request)
        self._by_request, self._decoding, self._prefill, self._requests = {}, set(), {}, []
        return request_ids

    def _arrivals(self, wait_s: float) -> Iterator[EpisodeId]:
        try:
            yield self._arrived.get(timeout=wait_s if self._waiting else 0)
            while True:
                yield self._arrived.get_nowait()
        except Empty:
            return

    def _ids(self, group_id: int) -> list[EpisodeId]:
        return [(group_id, index) for index in range(self.sampling.n)]

    def _episode(self, id: EpisodeId) -> Episode:
        return self.groups[id[0]].episodes[id[1]]

    def _advance(self, id: EpisodeId) -> None:
        """Ask for whatever the episode needs next: a reply, tokens, a score or nothing."""
        episode, sampling = self._episode(id), self.sampling
        if id in self._decoding or id in self._waiting or episode.score is not None:
            return
        allowed = sampling.remaining(id, episode)
        if episode.finish is None and sampling.has_ended_turn(id, episode):
            if environment := self.task.environment:
                row = self.prompts.row(id[0])
                messages = [*row.messages, *episode.messages, self._last_message(episode)]
                self._wait(id, environment.submit(messages, row.extra_info))
                return
            episode.finish = "stop"
        if episode.finish is None and allowed <= 0:
            episode.finish = "length"
        if episode.finish is not None:
            self._score(id)
            return
        if self._unreported[id[0]] and sampling.step_budget is not None:
            used = episode.sequence.versions.count(self._version)
            allowed = min(allowed, sampling.step_budget - used)
        if allowed > 0:
            self._request(id, allowed)

    def _request(self, id: EpisodeId, max_tokens: int) -> None:
        episode, sampling = self._episode(id), self.sampling
        sequence = episode.sequence
        ran_in_this_step = self._version in sequence.versions
        # With keep_kv, its earlier KV blocks are in the prefix cache under their old version.
        finds_kept_blocks = sampling.step_budget is not None or ran_in_this_step
        if not (sampling.keep_kv and finds_kept_blocks and episode.cache_version >= 0):
            episode.cache_version = self._version
        request = sampling.request(id, episode, max_tokens)
        self._requests.append(request)
        self._decoding.add(id)
        self._by_request[request.id] = id, sequence
        if sequence.last_turn or (episode.sampled and not ran_in_this_step):
            self._prefill[request.id] = len(sequence.tokens)

    def _last_message(self, episode: Episode) -> dict[str, str]:
        task = self.task
        decode = task.observations.decode_turn if task.observations else task.renderer.decode
        return {"role": "assistant", "content": decode(episode.sequence.last_turn)}

    def _score(self, id: EpisodeId) -> None:
        scorer = self.task.scorer
        ids = self._ids(id[0]) if scorer and scorer.takes_groups else [id]
        episodes = list(map(self._episode, ids))
        if not all(episode.finish for episode in episodes):
            return  # a batch reward waits until the whole group has finished
        for episode in episodes:
            sequence = episode.sequence
            episode.text = self.task.renderer.decode(sequence.tokens[sequence.prompt_length :])
        if scorer is None:
            self._episode(id).score = Score(0.0)
            return
        row = self.prompts.row(id[0])
        arguments = [
            row.reward_arguments(episode.text, [*episode.messages, self._last_message(episode)])
            for episode in episodes
        ]
        for each, future in zip(ids, scorer.submit_group(arguments), strict=True):
            if self._episode(each).score is None:
                self._wait(each, future)

    def _wait(self, id: EpisodeId, future: Future[Any]) -> None:
        self._waiting[id] = future
        future.add_done_callback(lambda _: self._arrived.put(id))

    def _receive(self, id: EpisodeId) -> None:
        episode, result = self._episode(id), self._waiting.pop(id).result()
        if isinstance(result, Score):
            assert self.task.scorer
            episode.score = result
            self.scores.append(result.value)
            self.counts["failures"] += result.failure is not None
            self.task.scorer.failure_rate.record(result.failure, self._episodes_per_step)
        else:
            self._observe(episode, result)

    def _observe(self, episode: Episode, reply: Reply) -> None:
        """Append the reply, unless it hits a limit: an episode ends with the model's turn."""
        assert self.task.environment and self.task.observations
        self.counts.update(tool_errors=reply.errors, tool_failures=reply.failure is not None)
        self.task.environment.failure_rate.record(reply.failure, self._episodes_per_step)
        if reply.messages is None:
            episode.finish = "failure" if reply.failure else "stop"
            return
        tokens = self.task.observations.observation(reply.messages, episode.sequence.tokens[-1])
        episode.finish = self.sampling.limit_met(episode, len(tokens))
        if episode.finish is None:
            episode.messages += [self._last_message(episode), *reply.messages]
            episode.sequence.extend(tokens, [0.0] * len(tokens), NOT_SAMPLED)

    def _report_if_idle(self, group_id: int) -> None:
        """Tell the scheduler of a group once none of its episodes decodes or awaits an answer."""
        is_busy = (id in self._decoding or id in self._waiting for id in self._ids(group_id))
        if group_id not in self._unreported or any(is_busy):
            return
        del self._unreported[group_id]
        scores = [episode.score for episode in self.groups[group_id].episodes]
        if not all(scores):
            state = State.PAUSED
        elif self.sampling.filter_groups and len({s.value for s in scores if s}) == 1:
            state = State.DROPPED  # DAPO's dynamic sampling
        else:
            state = State.ACCEPTED
        self._events.append((group_id, state))
