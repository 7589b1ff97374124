"""Chooses how many groups to keep in flight, for `rollout.partial.oversample=auto`.

Now and then the tuner simulates each choice on the latest groups' lengths and the engine's fitted
costs and KV cache. Before every step it takes the fastest choice whose stale share fits the limit,
less what earlier steps have overdrawn. It reads only what all ranks know, so all choose alike.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megarl.config import PartialConfig
from megarl.rollout.cost_model import Cost
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.scheduler import SchedulerRules
from megarl.rollout.simulation import AMPLE_CACHE, Lengths, Simulation

WORTH_IT = 1.05  # a smaller gain over plain rollout is within the simulation's error
_AS_FAST = 1.01  # of two choices this close, the less stale one is taken
_WINDOW = 256  # the latest groups, whose lengths are remembered
_FROM_A_STEP = 64  # the most groups that one step adds to them
_FIRST_FORECASTS = (1, 2, 4)  # the steps after which the first simulations run
_FORECAST_EVERY = 16
# The size of one simulation.
_MOST_BATCH = 64
_FEWEST_GROUPS = 96
_FEWEST_STEPS = 12
_AIM = 0.96  # of the limit, since single steps scatter widely
_REPAY_STEPS = 3  # over which an excess of stale tokens is made up for
# In batches. Some credit lets two choices take turns where the limit lies between them. With
# more, a long fresh stretch would pay for a long stale one.
_MOST_CREDIT = 0.4


class Forecast(NamedTuple):
    """A forecast is the simulated speed and staleness for one number of groups in flight."""

    in_flight: int
    rate: float  # trained tokens a second of rollout
    stale: float  # the share of them that older versions sampled


@dataclass
class TunerState:
    """Holds all that the automatic choice of partial rollout's oversampling depends on.

    The field names are part of the checkpoint format.
    """

    steps: int = 0
    # Each group is 1 if the filter dropped it or else 0, its prompt's length, and its answers'.
    recent: list[list[int]] = field(default_factory=list)
    simulated: list[list[int]] = field(default_factory=list)  # `recent` at the last forecast
    cost: list[float] = field(default_factory=list)  # the engine's, at that time
    cache: list[Any] = field(default_factory=list)  # and its `CacheSize`, if that has a bound
    overdrawn: float = 0.0  # stale tokens beyond the aim, over the tokens of a typical batch


class OversampleTuner:
    """This tuner picks the fastest oversampling whose share of stale tokens is within the limit.

    Call `rules` before a step and `observe` after it.
    """

    def __init__(
        self,
        widest: SchedulerRules,
        partial: PartialConfig,
        replicas: int,
        step_budget: int = 0,
        assumed_cost: Cost | None = None,
    ) -> None:
        """Create the oversampling tuner. Its first rollout does not oversample, as it has no data.

        Args:
            widest: the rules with as many groups in flight as `max_age` allows.
            step_budget: the tokens that a sample may get in one step, in budget mode.
            assumed_cost: takes the place of the measured cost, so that no clock decides.
        """
        self._widest = widest
        self._partial = partial
        self._replicas = replicas
        self._step_budget = step_budget
        self._assumed_cost = assumed_cost
        self.restore(TunerState())

    def restore(self, state: TunerState) -> None:
        """Restore the oversampling tuner from a checkpoint, at any batch size or layout."""
        self.state = state
        self._forecasts = list(self._forecast())

    def rules(self) -> SchedulerRules:
        """Return the scheduler's limits for the next step, with the oversampling predicted best."""
        batch = self._widest.batch_size
        if not self._forecasts:
            return self._rules(batch, batch)
        plain = self._forecasts[0]
        room = self._partial.max_stale_ratio - self.state.overdrawn / _REPAY_STEPS
        allowed = [f for f in self._forecasts if f.rate > WORTH_IT * plain.rate and f.stale <= room]
        best = max((f.rate for f in allowed), default=0)
        chosen = next((f for f in allowed if f.rate * _AS_FAST >= best), plain)
        return self._rules(batch, chosen.in_flight)

    def observe(
        self,
        trained: Lengths,
        dropped: Lengths,
        stale_tokens: int,
        cost: Cost,
        cache: Sequence[Any] = (),
    ) -> None:
        """Record a finished step, and simulate the choices of oversampling again if that is due.

        Args:
            trained: the prompt's and answers' lengths of each group in the batch.
            dropped: the same for the groups that the filter dropped.
            stale_tokens: the batch's tokens that older policy versions sampled.
            cost: the fit to the engine's step times so far.
            cache: the fields of one replica's `CacheSize`, if it has a bound.
        """
        state = self.state
        groups = [[0, *group] for group in trained] + [[1, *group] for group in dropped]
        if len(groups) > _FROM_A_STEP:
            groups = random.Random(state.steps).sample(groups, _FROM_A_STEP)
        state.steps = state.steps + 1
        state.recent = (state.recent + groups)[-_WINDOW:]

        tokens = sum(sum(group[1:]) for group in trained)
        sizes = [sum(group[2:]) for group in state.recent if not group[0]]
        typical = sum(sizes) * len(trained) / len(sizes) if sizes else tokens
        beyond = stale_tokens - _AIM * self._partial.max_stale_ratio * tokens
        state.overdrawn = max(state.overdrawn + beyond / max(typical, 1), -_MOST_CREDIT)
        if state.steps in _FIRST_FORECASTS or state.steps % _FORECAST_EVERY == 0:
            state.simulated = state.recent
            state.cost = list(self._assumed_cost or cost)
            state.cache = list(cache)
            self._forecasts = list(self._forecast())

    def _forecast(self) -> Iterator[Forecast]:
        """Simulate rollouts with more groups in flight, until too many tokens are off-policy."""
        groups = self.state.simulated
        partial = self._partial
        if all(group[0] for group in groups):
            return
        # One engine stands for all replicas. Of a large batch it gets a part, in which every
        # sequence costs as much time and cache as those that it stands for.
        whole = self._widest.batch_size
        batch = min(whole, _MOST_BATCH)
        stands_for = whole / batch / self._replicas
        cost = (self._assumed_cost or Cost(*self.state.cost)).scaled(stands_for)
        cache = CacheSize(*self.state.cache or AMPLE_CACHE)
        cache = cache._replace(tokens=cache.tokens / stands_for)
        warm_up = min(partial.max_age + 1, _FEWEST_STEPS)
        steps = warm_up + max(_FEWEST_STEPS, _FEWEST_GROUPS // batch)
        # Whole copies, shuffled, so that every group weighs the same.
        rng = random.Random(0)
        copies = math.ceil(steps * batch / len(groups))
        drawn = [group for _ in range(copies) for group in rng.sample(groups, len(groups))]
        lengths = [group[1:] for group in drawn]
        simulation = Simulation(self._widest, 1, lengths, cost, partial.keep_kv, cache=cache)
        simulation.constant = {place for place, group in enumerate(drawn) if group[0]}
        simulation.step_budget = self._step_budget
        for in_flight in _choices(batch, warm_up * batch):
            simulation.rules = replace(self._rules(batch, in_flight), max_dropped=None)
            rate, stale = simulation.outcome(steps, warm_up)
            yield Forecast(in_flight * whole // batch, rate, stale)
            if stale > partial.max_stale_ratio:
                return

    def _rules(self, batch: int, in_flight: int) -> SchedulerRules:
        budgeted = self._widest.budgeted and in_flight > batch
        return replace(self._widest, batch_size=batch, in_flight=in_flight, budgeted=budgeted)


def _choices(batch: int, most: int) -> Iterator[int]:
    """Yield the numbers of groups in flight that are worth simulating, from `batch` to `most`.

    The stale share rises fastest at first, so the gaps between them begin small.
    """
    count = batch
    while count < most:
        yield count
        count += max(1, batch // 16, (count - batch) // 3)
    yield most
