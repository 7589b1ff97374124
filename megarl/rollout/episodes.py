"""A leader's own groups: turns samples into requests, tokens into samples, and scores them."""

import concurrent.futures
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from megarl.data.prompts import Prompts
from megarl.models.text import Text
from megarl.records import Group, Key, Sample, Score
from megarl.rollout.pool import Event, State
from megarl.rollout.replica import Delta, Request
from megarl.tasks.scorer import Scorer

_request_numbers = itertools.count()


@dataclass(frozen=True)
class Sampling:
    n: int
    temperature: float
    response_limit: int
    total_limit: int
    stop_ids: tuple[int, ...]
    seed: int
    step_budget: int | None = None  # new tokens of a capped sample in one step
    keep_kv: bool = False
    filter_groups: bool = False

    def remaining(self, key: Key, sample: Sample) -> int:
        return min(self.response_limit - sample.sampled, self.total_limit - len(sample.tokens))

    def request(self, key: Key, sample: Sample, max_tokens: int) -> Request:
        return Request(
            f"{next(_request_numbers):012d}",  # fixed width, so that all ranks sort them alike
            list(sample.tokens),
            max_tokens,
            self.temperature,
            self.stop_ids,
            self.request_seed(key, sample),
            sample.cache_version,
        )

    def request_seed(self, key: Key, sample: Sample) -> int:
        identity = repr((self.seed, *key, len(sample.tokens))).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=7).digest())


class Episodes:
    def __init__(self, prompts: Prompts, text: Text, scorer: Scorer, sampling: Sampling) -> None:
        self.prompts, self.text, self.scorer, self.sampling = prompts, text, scorer, sampling
        self.groups: dict[int, Group] = {}
        self.counts: Counter[str] = Counter()  # of this step
        self.scores: list[float] = []  # likewise, whatever becomes of their groups
        self._decoding: dict[Key, str] = {}
        self._key_of: dict[str, Key] = {}
        self._scoring: dict[Key, Future[Score]] = {}
        self._scored: SimpleQueue[Key] = SimpleQueue()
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

    def take_events(self, limit: int) -> list[Event]:
        events, self._events = self._events[:limit], self._events[limit:]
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
                if delta.finish == "stop":
                    sample.finish = "stop"
                self._advance(key)
                self._settle(key[0])

    def collect_scores(self, wait_s: float | None) -> None:
        """Take the scores that have come. Waits that long for one, or with None for all."""
        if wait_s is None:
            concurrent.futures.wait(self._scoring.values())
        arrived = list(self._arrivals(wait_s or 0))
        for key in sorted(self._scoring) if wait_s is None else arrived:
            if key in self._scoring:
                score = self._sample(key).score = self._scoring.pop(key).result()
                self.scores.append(score.value)
                self.counts["failures"] += score.failure is not None
                self.scorer.failure_rate.record(score, self._expected_samples)
                self._settle(key[0])

    def release(self) -> list[str]:
        """Give up the requests in the engine, and name them. Their samples keep every token."""
        ids = list(self._key_of)
        self._key_of, self._decoding, self._prefill, self._requests = {}, {}, {}, []
        return ids

    def _arrivals(self, wait_s: float) -> Iterator[Key]:
        try:
            yield self._scored.get(timeout=wait_s if self._scoring else 0)
            while True:
                yield self._scored.get_nowait()
        except Empty:
            return

    def _keys(self, group_id: int) -> Sequence[Key]:
        return [(group_id, index) for index in range(self.sampling.n)]

    def _sample(self, key: Key) -> Sample:
        return self.groups[key[0]].samples[key[1]]

    def _advance(self, key: Key) -> None:
        """Give the sample whatever it needs next: tokens, a score or nothing."""
        sample, sampling = self._sample(key), self.sampling
        if key in self._decoding or key in self._scoring or sample.score is not None:
            return
        allowed = sampling.remaining(key, sample)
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
        # A paused sample has left the engine; it finds its kept blocks under their old version.
        finds_kept_blocks = sampling.keep_kv and sampling.step_budget is not None
        if not (finds_kept_blocks and sample.cache_version >= 0):
            sample.cache_version = self._version
        request = sampling.request(key, sample, max_tokens)
        self._requests.append(request)
        self._decoding[key], self._key_of[request.id] = request.id, key
        if sample.sampled:
            self._prefill[request.id] = len(sample.tokens)

    def _score(self, key: Key) -> None:
        sample, row = self._sample(key), self.prompts.row(key[0])
        future = self._scoring[key] = self.scorer.submit(
            data_source=row.data_source,
            solution_str=self.text.decode(sample.tokens[sample.prompt_length :]),
            ground_truth=row.ground_truth,
            extra_info=row.extra_info,
        )
        future.add_done_callback(lambda _: self._scored.put(key))

    def _settle(self, group_id: int) -> None:
        """Report the group once nothing is under way for it."""
        under_way = (k in self._decoding or k in self._scoring for k in self._keys(group_id))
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
