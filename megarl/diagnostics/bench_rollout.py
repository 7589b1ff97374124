"""`megarl bench rollout` times the generation of the same prompts under each back end."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from megarl import engines
from megarl.build import Job
from megarl.config import PartialConfig
from megarl.rollout.baselines import RemoteEngine, generate_blocking
from megarl.rollout.cost_model import Cost
from megarl.rollout.engine import VllmEngine
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.replica import Request
from megarl.rollout.scheduler import SchedulerRules, training_rules
from megarl.rollout.simulation import Simulation, lengths_of
from megarl.rollout.stream import RolloutStream
from megarl.rollout.worker import RolloutWorker, replica_mesh
from megarl.types import Episode

Step = Callable[[int], int]  # runs one step, and returns this rank's tokens of the batch
_PARTIAL: dict[str, tuple[Any, bool]] = {  # rollout.partial.mode and keep_kv
    "loop": ("none", False),
    "turns": ("none", False),
    "stop": ("stop", False),
    "budget": ("budget", False),
    "keep_kv": ("stop", True),
}


def _turn_by_turn(runner: Any) -> None:
    """Make multi-turn rollout synchronous: all episodes finish a turn before any goes on."""
    collect = runner.collect
    runner.collect = lambda _: None if runner.is_decoding else collect(None)


class RolloutBench:
    """Times rollout on a job's first task under each back end, and prints their speeds.

    `backends` maps each name to its own `oversample`, or to None for the config's.
    """

    def __init__(self, job: Job, steps: int, backends: dict[str, float | str | None]) -> None:
        self.job = job
        self.steps = steps
        self.backends = backends
        self.world = job.world
        self.task = job.tasks[0]
        self.rollout = job.config.rollout
        self.batch_size = job.config.data.batch_size
        self.tp = self.rollout.tensor_parallel
        self.is_leader = self.world.rank % self.tp == 0
        self.lengths: list[list[int]] = []  # these three come from the plain step loop alone
        self.cost: Cost | None = None
        self.cache = CacheSize()
        self.timings: dict[str, list[tuple[float, int]]] = {}
        self.chosen: dict[str, float] = {}  # the latest oversample of a back end under `auto`

    def run(self) -> None:
        backends = list(self.backends)
        if "zmq" in backends:  # first, while the device's memory is free
            self._measure_remote()
        if set(backends) != {"zmq"}:
            rules = [self._rules(name) for name in backends if name in _PARTIAL]
            groups = max((each.in_flight for each in rules), default=self.batch_size)
            load = engines.load_of_tasks(self.job)._replace(requests=groups * self.rollout.n)
            engine = engines.start_engine(self.job, load, from_files=True)
            steps = {name: self._step_of(name, engine) for name in backends if name != "zmq"}
            # They take turns, so that a machine that slows down slows all alike. Requests that
            # stay in the engine would decode during the others' turns.
            alone = {name: steps.pop(name) for name in ["keep_kv"] if name in steps}
            self._measure(steps)
            self._measure(alone)
        self.world.say(self._table(backends))

    def _partial(self, name: str) -> PartialConfig:
        mode, keep_kv = _PARTIAL[name]
        oversample: Any = self.backends.get(name) or self.rollout.partial.oversample
        return replace(self.rollout.partial, mode=mode, keep_kv=keep_kv, oversample=oversample)

    def _rules(self, name: str) -> SchedulerRules:
        return training_rules(self.batch_size, self._partial(name))

    def _step_of(self, name: str, engine: VllmEngine) -> Step:
        if name == "blocking":

            def blocking(step: int) -> int:
                tokens = generate_blocking(engine, self._requests(step))
                return tokens if self.is_leader else 0

            return blocking
        partial = self._partial(name)
        worker = RolloutWorker(
            replica_mesh(self.world, self.tp),
            engine,
            replace(self.rollout, partial=partial),
            self.task.renderer.decode,
        )
        stream = RolloutStream(worker, [self.task], [1], self._rules(name), partial)
        if name == "turns":
            _turn_by_turn(stream.runner)

        def step_loop(step: int) -> int:
            rollout = stream.next_batch(version=step)
            assert rollout is not None
            if name == "loop":
                self.lengths += lengths_of(rollout.summaries)
                self.cost = Cost(*rollout.engine_cost)
                self.cache = CacheSize(*rollout.engine_cache)
            if stream.tuner:
                self.chosen[name] = rollout.metrics["partial/oversample"]
            return sum(episode.sampled for episode in rollout.episodes.values())

        return step_loop

    def _measure_remote(self) -> None:
        if not self.is_leader:
            self._measure({"zmq": lambda _: 0})
            return
        with_log_probs = self.rollout.calculate_log_probs
        arguments = engines.engine_arguments(self.job, engines.load_of_tasks(self.job))
        remote = RemoteEngine(arguments, with_log_probs)
        self._measure({"zmq": lambda step: remote.generate(self._requests(step))})
        remote.close()

    def _requests(self, step: int) -> list[Request]:
        """Build the same engine requests and seeds that a real rollout would give this replica."""
        world = self.world
        sampling = self.task.sampling
        prompts = self.task.prompts
        requests = []
        first = step * self.batch_size
        groups = list(itertools.islice(prompts.positions_from(0), first, first + self.batch_size))
        for group in groups[world.rank // self.tp :: world.size // self.tp]:
            episode = Episode.from_prompt(prompts.tokens(group), prompts.images(group))
            episode.cache_version = step
            for id in ((group, index) for index in range(sampling.n)):
                requests.append(sampling.request(id, episode, sampling.remaining(id, episode)))
        return requests

    def _measure(self, backends: dict[str, Step]) -> None:
        world = self.world
        for step in range(self.steps):
            for name in list(backends)[:: -1 if step % 2 else 1]:
                world.barrier()
                start = time.perf_counter()
                tokens = sum(world.all_gather(backends[name](step)))
                seconds = time.perf_counter() - start
                self.timings.setdefault(name, []).append((seconds, tokens))
                line = f"{name} step {step + 1}/{self.steps}: {tokens} tokens, {seconds:.2f} s"
                chosen = f", oversample {self.chosen[name]:.3g}" if name in self.chosen else ""
                world.say(line + chosen)

    def _simulated_gains(self, backends: Sequence[str]) -> dict[str, float]:
        if self.cost is None or self.rollout.has_environment:
            return {}
        replicas = self.world.size // self.tp
        rates = {}
        for name in {"loop", "stop", "keep_kv"}.intersection(backends):
            if self._partial(name).is_auto:  # it has no one setting to simulate
                continue
            rules = self._rules(name)
            keep_kv = name == "keep_kv"
            simulation = Simulation(
                rules, replicas, self.lengths, self.cost, keep_kv, cache=self.cache
            )
            rates[name] = simulation.outcome(self.steps)[0]
        return {name: rate / rates["loop"] for name, rate in rates.items() if name != "loop"}

    def _table(self, backends: Sequence[str]) -> str:
        totals = {
            name: [sum(column) for column in zip(*self.timings[name][1:], strict=True)]
            for name in backends
        }
        rates = {name: tokens / seconds for name, (seconds, tokens) in totals.items()}
        base = "loop" if "loop" in rates else backends[0]
        simulated = self._simulated_gains(backends)
        lines = [
            f"\nTokens of the groups that a step would train on, over steps 2 to {self.steps}:",
            f"{'back end':<10}{'s/step':>10}{'tokens/s':>12}{'vs ' + base:>14}",
        ]
        if simulated:
            lines[-1] += f"{'simulated':>12}"
        for name, (seconds, _) in totals.items():
            per_step = seconds / (self.steps - 1)
            ratio = rates[name] / rates[base]
            forecast = f"{simulated[name]:>11.3f}x" if name in simulated else ""
            lines.append(
                f"{name:<10}{per_step:>10.2f}{rates[name]:>12.1f}{ratio:>13.3f}x{forecast}"
            )
        return "\n".join(lines)
