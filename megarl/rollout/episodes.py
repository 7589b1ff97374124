"""A leader's own groups: gives each sample its next tokens, reply or score."""

import concurrent.futures
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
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
from megarl.types import NOT_SAMPLED, Group, Key, Sample, Score


@dataclass(frozen=True)
class Task:
    """What answers the model: the reward, and between its turns perhaps an environment."""

    text: Renderer
    scorer: Scorer
    environment: Environment | None = None
    turns: ObservationEncoder | None = None

    @property
    def workers(self) -> list[Scorer | Environment]:
        return [self.scorer, self.environment] if self.environment else [self.scorer]

    def close(self) -> None:
        for workers in self.workers:
            workers.close()


class EpisodeRunner:
    def __init__(self, prompts: Prompts, task: Task, sampling: Sampling) -> None:
        self.prompts, self.task, self.sampling = prompts, task, sampling
        self.groups: dict[int, Group] = {}
        self.counts: Counter[str] = Counter()  # of this step
        self.scores: list[float] = []  # likewise, whatever becomes of their groups
        self._decoding: dict[Key, str] = {}
        self._key_of: dict[str, Key] = {}
        self._waiting: dict[Key, Future[Any]] = {}  # for a score or a reply
        self._arrived: SimpleQueue[Key] = SimpleQueue()
        self._prefill: dict[str, int] = {}  # prompt lengths of continuations not yet started
        self._requests: list[Request] = []
        self._events: list[Event] = []
        self._open: dict[int, bool] = {}  # groups that owe an event, and whether they are capped
        self._version = self._expected_samples = 0

    def begin(self, version: int, expected_samples: int) -> None:
        self._version, self._expected_samples = version, expected_samples
        # Events that came too late for the last vote are found again when their group is started.
        self._events, self._open, self.counts, self.scores = [], {}, Counter(), []

    @property
    def is_decoding(self) -> bool:
        return bool(self._decoding)

    def start(self, group_id: int, capped: bool) -> None:
        if group_id not in self.groups:
            prompt = self.prompts.tokens(group_id)
            samples = [Sample.from_prompt(prompt) for _ in range(self.sampling.n)]
            self.groups[group_id] = Group(group_id, samples)
        self._open[group_id] = capped
        for key in self._keys(group_id):
            self._advance(key)
        self._settle(group_id)

    def take_requests(self) -> list[Request]:
        requests, self._requests = self._requests, []
        return requests

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def absorb(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            key = self._key_of[delta.id]
            sample = self._sample(key)
            sample.extend(delta.tokens, delta.logprobs, self._version)
            if delta.id in self._prefill:
                self.counts["reprefill"] += self._prefill.pop(delta.id) - delta.cached_tokens
            if delta.finish is not None:
                del self._key_of[delta.id], self._decoding[key]
                self._advance(key)
                self._settle(key[0])

    def collect(self, wait_s: float | None) -> None:
        """Take in scores and replies. Waits that long for one, or with None for all."""
        if wait_s is None:
            concurrent.futures.wait(self._waiting.values())
        arrived = list(self._arrivals(wait_s or 0))
        for key in sorted(self._waiting) if wait_s is None else arrived:
            if key in self._waiting and self._waiting[key].done():
                self._receive(key)
                self._advance(key)
                self._settle(key[0])

    def await_replies(self) -> None:
        """Between rollouts: let the environment's running calls end, and keep what they say."""
        for key in [key for key in self._waiting if self._sample(key).finish is None]:
            self._receive(key)

    def release(self) -> list[str]:
        """Give up the requests in the engine, and name them. Their samples keep every token."""
        ids = list(self._key_of)
        self._key_of, self._decoding, self._prefill, self._requests = {}, {}, {}, []
        return ids

    def _arrivals(self, wait_s: float) -> Iterator[Key]:
        try:
            yield self._arrived.get(timeout=wait_s if self._waiting else 0)
            while True:
                yield self._arrived.get_nowait()
        except Empty:
            return

    def _keys(self, group_id: int) -> Sequence[Key]:
        return [(group_id, index) for index in range(self.sampling.n)]

    def _sample(self, key: Key) -> Sample:
        return self.groups[key[0]].samples[key[1]]

    def _advance(self, key: Key) -> None:
        """Give the sample whatever it needs next: a reply, tokens, a score or nothing."""
        sample, sampling = self._sample(key), self.sampling
        if key in self._decoding or key in self._waiting or sample.score is not None:
            return
        allowed = sampling.remaining(key, sample)
        if sample.finish is None and sampling.has_ended_turn(key, sample):
            if environment := self.task.environment:
                row = self.prompts.row(key[0])
                messages = [*row.messages, *sample.messages, self._last_message(sample)]
                self._wait(key, environment.submit(messages, row.extra_info))
                return
            sample.finish = "stop"
        if sample.finish is None and allowed <= 0:
            sample.finish = "length"
        if sample.finish is not None:
            self._score(key)
            return
        if self._open[key[0]] and sampling.step_budget is not None:
            allowed = min(allowed, sampling.step_budget - sample.versions.count(self._version))
        if allowed > 0:
            self._request(key, allowed)

    def _request(self, key: Key, max_tokens: int) -> None:
        sample, sampling = self._sample(key), self.sampling
        ran_in_this_step = self._version in sample.versions
        # A sample that has left the engine finds its kept blocks under their old version.
        finds_kept_blocks = sampling.step_budget is not None or ran_in_this_step
        if not (sampling.keep_kv and finds_kept_blocks and sample.cache_version >= 0):
            sample.cache_version = self._version
        request = sampling.request(key, sample, max_tokens)
        self._requests.append(request)
        self._decoding[key], self._key_of[request.id] = request.id, key
        if sample.last_turn or (sample.sampled and not ran_in_this_step):
            self._prefill[request.id] = len(sample.tokens)

    def _last_message(self, sample: Sample) -> dict[str, str]:
        said = self.task.turns.said if self.task.turns else self.task.text.decode
        return {"role": "assistant", "content": said(sample.last_turn)}

    def _score(self, key: Key) -> None:
        scorer, row = self.task.scorer, self.prompts.row(key[0])
        keys = self._keys(key[0]) if scorer.takes_groups else [key]
        samples = list(map(self._sample, keys))
        if not all(sample.finish for sample in samples):
            return  # the group's last sample will bring this one along
        arguments = [
            row.reward_arguments(
                self.task.text.decode(sample.tokens[sample.prompt_length :]),
                [*sample.messages, self._last_message(sample)],
            )
            for sample in samples
        ]
        for each, sample, future in zip(keys, samples, scorer.submit_group(arguments), strict=True):
            if sample.score is None:
                self._wait(each, future)

    def _wait(self, key: Key, future: Future[Any]) -> None:
        self._waiting[key] = future
        future.add_done_callback(lambda _: self._arrived.put(key))

    def _receive(self, key: Key) -> None:
        sample, result = self._sample(key), self._waiting.pop(key).result()
        if isinstance(result, Score):
            sample.score = result
            self.scores.append(result.value)
            self.counts["failures"] += result.failure is not None
            self.task.scorer.failure_rate.record(result.failure, self._expected_samples)
        else:
            self._observe(sample, result)

    def _observe(self, sample: Sample, reply: Reply) -> None:
        """Append the reply, or end the episode without it: no sample ends in an observation."""
        assert self.task.environment and self.task.turns
        self.counts.update(tool_errors=reply.errors, tool_failures=reply.failure is not None)
        self.task.environment.failure_rate.record(reply.failure, self._expected_samples)
        if reply.messages is None:
            sample.finish = "failure" if reply.failure else "stop"
            return
        tokens = self.task.turns.observation(reply.messages, sample.tokens[-1])
        sample.finish = self.sampling.limit_met(sample, len(tokens))
        if sample.finish is None:
            sample.messages += [self._last_message(sample), *reply.messages]
            sample.extend(tokens, [0.0] * len(tokens), NOT_SAMPLED)

    def _settle(self, group_id: int) -> None:
        """Report the group once nothing is under way for it."""
        under_way = (k in self._decoding or k in self._waiting for k in self._keys(group_id))
        if group_id not in self._open or any(under_way):
            return
        del self._open[group_id]
        scores = [sample.score for sample in self.groups[group_id].samples]
        if not all(scores):
            state = State.PAUSED
        elif self.sampling.filter_groups and len({s.value for s in scores if s}) == 1:
            state = State.DROPPED
        else:
            state = State.ACCEPTED
        self._events.append((group_id, state))
