"""Simulates rollouts with the real scheduler, and engines that only keep time.

One scheduler stands for the copies on all engine replicas. Rewards and tools take no time, and no
group moves to another replica.
"""

import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from megarl.rollout import status_sync
from megarl.rollout.cost_model import Cost
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.scheduler import Event, Plan, RolloutScheduler, SchedulerRules, State
from megarl.rollout.simulated_engine import SimulatedEngine
from megarl.types import EpisodeSummary, by_group

Lengths = Sequence[Sequence[int]]  # for each group its prompt, and then its answers
AMPLE_CACHE = CacheSize(block=32)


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
    cache: CacheSize = AMPLE_CACHE  # of each replica

    def steps(self, count: int) -> Iterator[Step]:
        """Simulate the rollouts of the first `count` training steps, and yield each."""
        scheduler = RolloutScheduler(self.rules, self.replicas)
        done: dict[int, list[int]] = {}  # the tokens of each sample
        longest = max(group[0] + max(group[1:]) for group in self.lengths)
        largest_group = (max(map(len, self.lengths)) - 1) * float(self.cache.footprint(longest))
        for version in range(count):
            scheduler.rules = self.rules
            stale = {group: sum(done[group]) for group in done}
            engines = [
                SimulatedEngine(self.cost, self.cache, largest_group) for _ in range(self.replicas)
            ]
            step = self._roll_out(scheduler, version, engines, done)
            step.groups = scheduler.take_batch()
            step.tokens = sum(sum(self.of(group)[1:]) for group in step.groups)
            step.stale_tokens = sum(stale.get(group, 0) for group in step.groups)
            for engine in engines:
                for group, index, missing in engine.unfinished():
                    done[group][index] -= missing
            done = {group: done[group] for group in scheduler.entries}
            yield step

    def of(self, group: int) -> Sequence[int]:
        """Return the length of a group's prompt, followed by the lengths of its answers."""
        return self.lengths[group % len(self.lengths)]

    def _roll_out(
        self,
        scheduler: RolloutScheduler,
        version: int,
        engines: list[SimulatedEngine],
        done: dict[int, list[int]],
    ) -> Step:
        """Simulate one step's rollout, until the scheduler gives the stop signal.

        Each started request counts in `done` as if it had reached its end. The caller corrects
        that.
        """
        step = Step()
        start = time.perf_counter()
        plan = scheduler.begin(version, _rooms(engines))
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
            if scheduler.waiting and any(_rooms(engines)):
                plan = scheduler.plan(_rooms(engines))
            elif self.replicas == 1:  # it has no one to wait for
                engines[0].run_until_a_group_ends(or_there_is_room=scheduler.waiting > 0)
                scheduler.record(self._events(engines, done, step))
                plan = scheduler.plan(_rooms(engines))
            else:
                plan = self._exchange_status(scheduler, engines, done, step)
        step.seconds = max(engine.clock for engine in engines)
        return step

    def _events(
        self, engines: list[SimulatedEngine], done: dict[int, list[int]], step: Step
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
        engines: list[SimulatedEngine],
        done: dict[int, list[int]],
        step: Step,
    ) -> Plan:
        """Simulate one status exchange among engine replicas, and return the scheduler's next plan.

        Each replica sends its message after its next engine step, and decodes on until all have.
        """
        for engine in engines:
            engine.run(self.stride)
        last_end = max((at for engine in engines for _, at in engine.finished), default=0)
        events = self._events(engines, done, step)
        message = status_sync.encode(events, False, [scheduler.span], _rooms(engines))
        received_at = max(e.clock for e in engines) + 2 * (self.replicas - 1) * self.hop_s
        for engine in engines:
            while engine.running and engine.clock < received_at:
                engine.run(self.stride)
            engine.clock = max(engine.clock, received_at)

        start = time.perf_counter()
        result = status_sync.decode(message, [scheduler.span])
        scheduler.record(result.events)
        plan = scheduler.plan(list(result.rooms)) if result.events else Plan()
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


def _rooms(engines: list[SimulatedEngine]) -> list[int]:
    return [engine.room() for engine in engines]
