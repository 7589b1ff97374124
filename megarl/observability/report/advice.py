"""The report suggests settings of partial rollout by simulating them on a run's own lengths."""

import itertools
import math
import random
from dataclasses import dataclass

from megarl.config import PartialConfig
from megarl.observability.report.runs import Run
from megarl.rollout.cost_model import Cost
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.scheduler import training_rules
from megarl.rollout.simulation import AMPLE_CACHE, Simulation
from megarl.rollout.tuner import WORTH_IT

_OVERSAMPLES = (1.25, 1.5, 2.0, 3.0)
_AGES = (1, 2, 4, 8)
_STEPS = 24
_MOST_REPLICAS = 4
_MOST_STRIDES = 128


@dataclass
class Forecast:
    """A forecast is what the simulation predicts for one setting of `rollout.partial`."""

    partial: PartialConfig
    gain: float  # in trained tokens a second of rollout, over mode none
    stale: float  # the share of trained tokens that an older policy version sampled

    @property
    def is_mostly_stale(self) -> bool:
        """Tell whether most trained tokens would be off-policy, which can slow learning."""
        return self.stale > 0.5

    @property
    def keys(self) -> str:
        """Return the setting as command-line overrides."""
        names = ["mode", "oversample", "max_age"]
        if self.partial.keep_kv:
            names.append("keep_kv")
        return " ".join(f"rollout.partial.{n}={getattr(self.partial, n)}".lower() for n in names)


def suggestions(run: Run) -> list[Forecast]:
    """Suggest up to two settings of partial rollout, one without `keep_kv` and one with it.

    Each has the fewest off-policy tokens among the settings within 5% of the fastest. A setting
    that gains less than 5% is not suggested.
    """
    if not run.rollouts:
        return []
    last = run.rollouts[-1]
    replicas = min(last["replicas"], _MOST_REPLICAS)
    batch = math.ceil(len(last["lengths"]) * replicas / last["replicas"])
    recent = [group for line in run.rollouts for group in line["lengths"]]
    lengths = random.Random(0).choices(recent, k=batch * _STEPS)
    stride = math.ceil(max(max(group[1:]) for group in lengths) / _MOST_STRIDES)
    cache = CacheSize(*last.get("cache") or AMPLE_CACHE)  # an earlier release did not log it

    def outcome(partial: PartialConfig) -> tuple[float, float]:
        """Return a setting's trained tokens a second, and the share of them that is stale."""
        rules = training_rules(batch, partial)
        cost = Cost(*last["cost"])
        simulation = Simulation(
            rules, replicas, lengths, cost, partial.keep_kv, stride=stride, cache=cache
        )
        return simulation.outcome(_STEPS)

    plain_rate, _ = outcome(PartialConfig())
    chosen = []
    for keep_kv in (False, True):
        forecasts = []
        for oversample, age in itertools.product(_OVERSAMPLES, _AGES):
            if oversample <= age + 1:
                partial = PartialConfig("stop", age, oversample, keep_kv)
                rate, stale = outcome(partial)
                forecasts.append(Forecast(partial, rate / plain_rate, stale))
        enough = max(WORTH_IT, max(forecast.gain for forecast in forecasts) / WORTH_IT)
        good = [forecast for forecast in forecasts if forecast.gain >= enough]
        if good:
            chosen.append(min(good, key=lambda forecast: forecast.stale))
    return chosen
