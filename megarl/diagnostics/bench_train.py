"""Times whole training steps, and formats the table of `megarl bench train`."""

import statistics
import time

import torch

from megarl.distributed.world import World
from megarl.observability.metrics import matmul_rate
from megarl.types import Metrics

_PHASES = (
    "update_weights",
    "gen",
    "old_log_prob",
    "ref",
    "values",
    "teacher",
    "update_critic",
    "update_actor",
)


class TrainBench:
    """This benchmark collects each training step's metrics, and the machine's peak FLOP/s."""

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self.world = world
        self.dtype = dtype
        self.steps: list[Metrics] = []
        self._rates: list[float] = []
        self._began = time.perf_counter()

    def record(self, step: int, metrics: Metrics) -> None:
        """Store a finished step's metrics and wall time. All ranks call this as a step ends.

        The wall time runs from call to call, so it includes what lies between the phases.
        """
        self.steps.append(metrics | {"whole": time.perf_counter() - self._began})
        # A shared machine's speed drifts, so it is taken throughout.
        self._rates.append(matmul_rate(self.world, self.dtype, min(self.steps[-1]["whole"] / 8, 2)))
        self._began = time.perf_counter()

    def _mean(self, name: str) -> float:
        return statistics.fmean(step.get(name, 0.0) for step in self.steps[1:])

    def table(self) -> str:
        """Format the mean time by phase, the throughput and the peak memory of the recorded steps.

        The first step is left out. All ranks call this together.
        """
        whole = self._mean("whole")
        ceiling = statistics.fmean(self._rates)
        seconds = {phase: self._mean(f"timing_s/{phase}") for phase in _PHASES}
        seconds = {phase: value for phase, value in seconds.items() if value}
        seconds["bookkeeping"] = whole - sum(seconds.values())
        seconds["whole step"] = whole
        seconds["(dispatch, collect)"] = self._mean("timing_s/dispatch")
        tokens = self._mean("perf/total_num_tokens")
        computed = self._mean("perf/computed_tokens")
        rate = self._mean("perf/update_tflop") * 1e12 / seconds.get("update_actor", 1)
        peak = max(self.world.all_gather(self.steps[-1]["perf/peak_memory_gb"]))
        return "\n".join(
            [
                f"\nMeans over steps 2 to {len(self.steps)}:",
                *(f"{name:<20}{s:>9.3f} s{s / whole:>8.1%}" for name, s in seconds.items()),
                f"tokens: {tokens:.0f} a step, {tokens / whole:.1f} a second; "
                f"{self._mean('perf/response_tokens'):.0f} sampled, "
                f"{computed:.0f} computed in the update",
                f"update: {rate / 1e9:.1f} GFLOP/s, {rate / ceiling:.1%} of the measured "
                f"matrix-product rate ({ceiling / 1e9:.1f} GFLOP/s)",
                f"peak memory: {peak:.2f} GiB on the fullest rank",
            ]
        )
