"""`megarl bench rollout`: the same prompts through each way of generating."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from megarl.builder import Job
from megarl.rollout.baselines import RemoteEngine, generate_blocking
from megarl.rollout.cost_model import Cost
from megarl.rollout.engine import VllmEngine
from megarl.rollout.episodes import EpisodeRunner
from megarl.rollout.replica import Request
from megarl.rollout.simulation import Simulation, lengths_of
from megarl.rollout.worker import RolloutWorker, training_rules
from megarl.types import Sample

Step = Callable[[int], int]  # runs one step, and returns this rank's tokens of the batch
_PARTIAL = {  # rollout.partial.mode and keep_kv
    "loop": ("none", False),
    "turns": ("none", False),
    "stop": ("stop", False),
    "budget": ("budget", False),
    "keep_kv": ("stop", True),
}


class TurnByTurn(EpisodeRunner):
    """The whole batch ends a turn, and gets all its replies, before any sample starts the next."""

    def collect(self, wait_s: float | None) -> None:
        if not self.is_decoding:
            super().collect(None)


class RolloutBench:
    def __init__(self, job: Job, steps: int, backends: dict[str, float | None]) -> None:
        """A partial back end may have an `oversample` of its own."""
        self.backends = backends
        self.job, self.steps, self.tp = job, steps, job.config.rollout.tensor_parallel
        self.is_leader = job.world.rank % self.tp == 0
        self.lengths: list[list[int]] = []  # these two come from the plain step loop alone
        self.cost: Cost | None = None
        self.timings: dict[str, list[tuple[float, int]]] = {}

    def run(self) -> None:
        backends = list(self.backends)
        if "zmq" in backends:  # first, while the device's memory is free
            self._measure_remote()
        if set(backends) != {"zmq"}:
            variants = [self._variant(name) for name in backends if name in _PARTIAL] or [self.job]
            widest = max(variants, key=lambda job: training_rules(job.config).in_flight)
            engine, plain = widest.start_rollout(from_files=True)
            steps = {name: self._step_of(name, engine, plain) for name in backends if name != "zmq"}
            # They take turns, so that a machine that slows down slows all alike. Requests that
            # stay in the engine would decode during the others' turns.
            alone = {name: steps.pop(name) for name in ["keep_kv"] if name in steps}
            self._measure(steps)
            self._measure(alone)
        self.job.world.say(self._table(backends))

    def _variant(self, name: str) -> Job:
        rollout = self.job.config.rollout
        mode, keep_kv = _PARTIAL[name]
        oversample = self.backends.get(name) or rollout.partial.oversample
        partial = replace(rollout.partial, mode=mode, keep_kv=keep_kv, oversample=oversample)
        return replace(
            self.job, config=replace(self.job.config, rollout=replace(rollout, partial=partial))
        )

    def _step_of(self, name: str, engine: VllmEngine, first: RolloutWorker) -> Step:
        if name == "blocking":
            return lambda step: generate_blocking(engine, self._requests(step)) * self.is_leader
        worker = self._variant(name).rollout_worker(first.mesh, engine)
        if name == "turns":
            worker.episodes = TurnByTurn(self.job.prompts, self.job.task, worker.episodes.sampling)

        def step_loop(step: int) -> int:
            experience = worker.generate(version=step)
            assert experience is not None
            if name == "loop":
                self.lengths += lengths_of(experience.summaries)
                self.cost = Cost(*experience.engine_cost)
            return sum(sample.sampled for sample in experience.held.values())

        return step_loop

    def _measure_remote(self) -> None:
        if not self.is_leader:
            self._measure({"zmq": lambda _: 0})
            return
        with_log_probs = self.job.config.rollout.calculate_log_probs
        remote = RemoteEngine(self.job.engine_arguments(), with_log_probs)
        self._measure({"zmq": lambda step: remote.generate(self._requests(step))})
        remote.close()

    def _requests(self, step: int) -> list[Request]:
        """What the step loop would ask of this replica, seeds included."""
        job, batch = self.job, self.job.config.data.batch_size
        groups = range(step * batch, (step + 1) * batch)
        requests = []
        for group in groups[job.world.rank // self.tp :: job.world.size // self.tp]:
            sample = Sample.from_prompt(job.prompts.tokens(group))
            sample.cache_version = step
            for key in ((group, index) for index in range(job.sampling.n)):
                allowed = job.sampling.remaining(key, sample)
                requests.append(job.sampling.request(key, sample, allowed))
        return requests

    def _measure(self, backends: dict[str, Step]) -> None:
        world = self.job.world
        for step in range(self.steps):
            for name in list(backends)[:: -1 if step % 2 else 1]:
                world.barrier()
                start = time.perf_counter()
                tokens = sum(world.all_gather(backends[name](step)))
                seconds = time.perf_counter() - start
                self.timings.setdefault(name, []).append((seconds, tokens))
                world.say(f"{name} step {step + 1}/{self.steps}: {tokens} tokens, {seconds:.2f} s")

    def _simulated_gains(self, backends: Sequence[str]) -> dict[str, float]:
        if self.cost is None or self.job.config.has_environment:
            return {}
        replicas, rates = self.job.world.size // self.tp, {}
        for name in {"loop", "stop", "keep_kv"}.intersection(backends):
            rules, keep_kv = training_rules(self._variant(name).config), name == "keep_kv"
            simulation = Simulation(rules, replicas, self.lengths, self.cost, keep_kv)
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
            f"{'back end':<10}{'s/step':>10}{'tokens/s':>12}{'vs ' + base:>14}"
            + f"{'simulated':>12}" * bool(simulated),
        ]
        for name, (seconds, _) in totals.items():
            per_step, ratio = seconds / (self.steps - 1), rates[name] / rates[base]
            forecast = f"{simulated[name]:>11.3f}x" if name in simulated else ""
            lines.append(
                f"{name:<10}{per_step:>10.2f}{rates[name]:>12.1f}{ratio:>13.3f}x{forecast}"
            )
        return "\n".join(lines)
