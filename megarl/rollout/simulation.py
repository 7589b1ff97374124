"""Simulates rollouts with the real scheduler, and engines that only keep time.

One scheduler stands for the copies on all engine replicas. Rewards and tools take no time.
"""

import heapq
import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from megarl.rollout import status_sync
from megarl.rollout.cost_model import Cost
from megarl.rollout.scheduler import Event, Plan, RolloutScheduler, SchedulerRules, State
from megarl.types import EpisodeSummary, by_group

Lengths = Sequence[Sequence[int]]  # for each group its prompt, and then its answers
_BLOCK = 32  # tokens; a group's samples share whole blocks of their prompt


def lengths_of(summaries: Sequence[EpisodeSummary]) -> list[list[int]]:
    """Return each group's prompt and answer lengths in a real rollout, for the simulator."""
    return [
        [rows[0].prompt_length, *(max(row.sampled, 1) for row in rows)]
        for rows in by_group(summaries)
    ]


@dataclass
class Step:
    """This record describes the simulated rollout of one training step."""

    seconds: float = 0.0
    groups: list[int] = field(default_factory=list)  # of the batch
    dropped: list[int] = field(default_factory=list)
    tokens: int = 0
    stale_tokens: int = 0  # off-policy: sampled in earlier steps
    status_rounds: int = 0  # of the status sync
    status_bytes: int = 0  # that one leader sends in all of them
    control_s: float = 0.0  # one leader's real time in the scheduler and in reading messages
    stop_latency_s: float = 0.0  # from the last needed answer to the last engine's stop


class _Engine:
    """This simulated engine only keeps time. A tick is one decode step, which takes `cost`."""

    def __init__(self, cost: Cost) -> None:
        self.cost = cost
        self.clock = 0.0
        self.tick = 0
        self.context = 0
        self.prefill = 0
        self.running: list[tuple[int, int, int, int]] = []  # last tick, group, index, length
        self.open = Counter[int]()
        self.finished: list[tuple[int, float]] = []

    def start(
        self, group: int, prompt: int, done: Sequence[int], until: Sequence[int], kept: bool
    ) -> None:
        """Queue a group's answers in a simulated engine, to grow from lengths `done` to `until`.

        If their KV cache was `kept`, answers that have begun need no prefill.
        """
        count = 0
        for index, (so_far, answer) in enumerate(zip(done, until, strict=True)):
            if so_far < answer:
                if not (kept and so_far):
                    shared = (prompt - 1) // _BLOCK * _BLOCK if count else 0
                    self.prefill += prompt - shared + so_far
                self.context += prompt + so_far
                count += 1
                last = self.tick + answer - so_far
                heapq.heappush(self.running, (last, group, index, prompt + answer))
        self.open[group] = count
        if not count:  # it ended after the last round began
            self.finished.append((group, self.clock))

    def run(self, ticks: int) -> None:
        """Advance the simulated clock by `ticks` decode steps, or until no answer is running.

        The batch stays the same until an answer ends, so those steps are added up at once.
        """
        cost = self.cost
        running = self.running
        end = self.tick + ticks
        self.clock += cost.prefill_token * self.prefill
        self.prefill = 0
        while running and self.tick < end:
            count = len(running)
            ticks = min(end, running[0][0]) - self.tick
            self.clock += ticks * cost.decode(count, self.context + count * (ticks - 1) / 2)
            self.tick += ticks
            self.context += ticks * count
            while running and running[0][0] == self.tick:
                _, group, _, length = heapq.heappop(running)
                self.context -= length
                self.open[group] -= 1
                if not self.open[group]:
                    self.finished.append((group, self.clock))

    def run_until_a_group_ends(self) -> None:
        """Advance the simulated clock until all answers of some group have ended."""
        while not self.finished:
            self.run(self.running[0][0] - self.tick)


@dataclass
class Simulation:
    """A simulation predicts a run's rollouts from its answers' lengths and its engine's speed."""

    rules: SchedulerRules  # they may be changed between steps
    replicas: int
    lengths: Lengths  # taken in turn, over and over
    cost: Cost
    keep_kv: bool = False
    hop_s: float = 0.0  # of one message; a ring all-reduce takes two for each further leader
    stride: int = 1  # engine steps between two status messages; more are simulated faster
    constant: Container[int] = ()  # the places in `lengths` of groups that the filter drops
    step_budget: int = 0  # tokens of a sample in one step, if the rules are `budgeted`

    def steps(self, count: int) -> Iterator[Step]:
        """Simulate the rollouts of the first `count` training steps, and yield each."""
        scheduler = RolloutScheduler(self.rules, self.replicas)
        done: dict[int, list[int]] = {}  # the tokens of each sample
        for version in range(count):
            scheduler.rules = self.rules
            stale = {group: sum(done[group]) for group in done}
            engines = [_Engine(self.cost) for _ in range(self.replicas)]
            step = self._roll_out(scheduler, version, engines, done)
            step.groups = scheduler.take_batch()
            step.tokens = sum(sum(self.of(group)[1:]) for group in step.groups)
            step.stale_tokens = sum(stale.get(group, 0) for group in step.groups)
            for engine in engines:
                for last, group, index, _ in engine.running:
                    done[group][index] -= last - engine.tick
            done = {group: done[group] for group in scheduler.entries}
            yield step

    def of(self, group: int) -> Sequence[int]:
        """Return the length of a group's prompt, followed by the lengths of its answers."""
        return self.lengths[group % len(self.lengths)]

    def _roll_out(
        self,
        scheduler: RolloutScheduler,
        version: int,
        engines: list[_Engine],
        done: dict[int, list[int]],
    ) -> Step:
        """Simulate one step's rollout, until the scheduler gives the stop signal.

        Each started request counts in `done` as if it had reached its end. The caller corrects
        that.
        """
        step = Step()
        start = time.perf_counter()
        plan = scheduler.begin(version)
        step.control_s = time.perf_counter() - start
        while not plan.stop:
            for group in plan.start:
                entry = scheduler.entries[group]
                prompt, *until = self.of(group)
                so_far = done.get(group) or [0] * len(until)
                engine = engines[entry.replica]
                if entry.capped:
                    until = [
                        min(a, b + self.step_budget) for a, b in zip(until, so_far, strict=True)
                    ]
                # A group that goes on in the step in which it paused is in the prefix cache.
                engine.start(group, prompt, so_far, until, self.keep_kv or group in engine.open)
                done[group] = until
            if self.replicas == 1:  # it has no one to wait for
                engines[0].run_until_a_group_ends()
                scheduler.record(self._events(engines, done, step))
                plan = scheduler.plan()
            else:
                plan = self._exchange_status(scheduler, engines, done, step)
        step.seconds = max(engine.clock for engine in engines)
        return step

    def _events(
        self, engines: list[_Engine], done: dict[int, list[int]], step: Step
    ) -> list[Event]:
        events = []
        for engine in engines:
            for group, _ in engine.finished:
                if sum(done[group]) < sum(self.of(group)[1:]):
                    events.append((group, State.PAUSED))
                elif group % len(self.lengths) in self.constant:
                    events.append((group, State.DROPPED))
                    step.dropped.append(group)
                else:
                    events.append((group, State.ACCEPTED))
            engine.finished = []
        return events

    def _exchange_status(
        self,
        scheduler: RolloutScheduler,
        engines: list[_Engine],
        done: dict[int, list[int]],
        step: Step,
    ) -> Plan:
        """Simulate one status exchange among engine replicas, and return the scheduler's next plan.

        Each replica sends its message after its next engine step, and decodes on until all have.
        """
        for engine in engines:
            engine.run(self.stride)
        last_end = max((at for engine in engines for _, at in engine.finished), default=0)
        message = status_sync.encode(self._events(engines, done, step), False, [scheduler.span])
        received_at = max(e.clock for e in engines) + 2 * (self.replicas - 1) * self.hop_s
        for engine in engines:
            while engine.running and engine.clock < received_at:
                engine.run(self.stride)
            engine.clock = max(engine.clock, received_at)

        start = time.perf_counter()
        events = status_sync.decode(message, [scheduler.span]).events
        scheduler.record(events)
        plan = scheduler.plan() if events else Plan()
        step.control_s += time.perf_counter() - start
        step.status_rounds += 1
        step.status_bytes += 2 * message.nbytes * (self.replicas - 1) // self.replicas
        step.stop_latency_s = max(engine.clock for engine in engines) - last_end
        return plan

    def outcome(self, count: int, warm_up: int = 1) -> tuple[float, float]:
        """Simulate `count` steps, and return the trained tokens a second and the off-policy share.

        The first `warm_up` steps are left out.
        """
        steps = list(self.steps(count))[warm_up:]
        tokens = sum(s.tokens for s in steps)
        seconds = sum(s.seconds for s in steps)
        return tokens / max(seconds, 1e-9), sum(s.stale_tokens for s in steps) / max(tokens, 1)
