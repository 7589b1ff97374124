import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.observability.report.advice import suggestions
from megarl.observability.report.runs import Run
from megarl.rollout import status_sync
from megarl.rollout.cost_model import Cost, StepTimeMeter
from megarl.rollout.scheduler import SchedulerRules, State
from megarl.rollout.simulation import Simulation


@given(st.dictionaries(st.integers(5, 45), st.sampled_from(list(State)[1:])), st.booleans())
def test_the_leaders_messages_add_up(states, halt):
    events, groups = sorted(states.items()), [range(5, 46)]
    rooms = [[300, 0, 0], [0, -2, 0], [0, 0, status_sync.MOST_ROOM]]
    messages = [
        status_sync.encode(events[i::3], halt and i == 1, groups, rooms[i]) for i in range(3)
    ]
    assert status_sync.decode(np.bitwise_or.reduce(messages), groups) == status_sync.Result(
        events, halt, (300, -2, status_sync.MOST_ROOM)
    )


def test_the_meter_finds_the_cost_of_a_step():
    rng, meter, lengths = random.Random(0), StepTimeMeter(), {}
    for number in range(200):
        prefill = 0
        if number % 7 == 0:
            lengths[str(number)] = rng.randint(40, 90)
            meter.add(str(number), lengths[str(number)])
            meter.start(str(number), cached_tokens=32)
            prefill = lengths[str(number)] - 32
        if number % 17 == 16:
            meter.remove(oldest := next(iter(lengths)))
            del lengths[oldest]
        lengths = {request: length + 1 for request, length in lengths.items()}
        seconds = 0.04 + 0.003 * len(lengths) + 1e-6 * sum(lengths.values()) + 0.002 * prefill
        meter.record(0, 0.01)  # as when asynchronous scheduling only launches a batch
        meter.record(len(lengths), seconds - 0.01)
    assert meter.cost() == pytest.approx((0.04, 0.003, 1e-6, 0.002), rel=1e-4)


def test_no_cost_is_negative_and_an_unused_engine_has_none():
    meter = StepTimeMeter()
    assert meter.cost() == (0, 0, 0, 0)
    meter.record(1, 0.3)
    meter.record(2, 0.1)  # noise: the larger batch was quicker
    assert meter.cost() == pytest.approx((0.2, 0, 0, 0))


@pytest.mark.parametrize(("keep_kv", "prefill"), [(False, 2 + 1 + 2), (True, 2)])
def test_a_worked_example(keep_kv, prefill):
    """Group 1 ends after one token. Group 0 is carried, is due, and needs nine more."""
    lengths = [[2, 10], [2, 1], [2, 20]]
    rules = SchedulerRules(batch_size=1, in_flight=2, max_age=1)
    first, second = Simulation(rules, 1, lengths, Cost(1, 0, 0, 100), keep_kv).steps(2)
    assert (first.groups, first.seconds) == ([1], 1 + 100 * 4)
    assert (second.groups, second.tokens, second.stale_tokens) == ([0], 10, 1)
    assert second.seconds == 9 + 100 * prefill


@given(
    st.integers(1, 5), st.integers(0, 12), st.integers(0, 3), st.integers(1, 6), st.integers(0, 99)
)
def test_every_simulated_step_trains_a_new_batch(batch, extra, max_age, replicas, seed):
    rng = random.Random(seed)
    lengths = [[3, rng.randint(1, 30), rng.randint(1, 4)] for _ in range(17)]
    rules = SchedulerRules(batch, batch + extra, max_age, refills=batch)
    steps = list(Simulation(rules, replicas, lengths, Cost(1, 1, 0, 1), hop_s=0.3).steps(8))
    assert len({group for step in steps for group in step.groups}) == 8 * batch
    assert all(0 <= step.stale_tokens <= step.tokens * bool(max_age) for step in steps)


def test_partial_rollout_gains_most_from_a_long_tail():
    def advice(draw, **logged):
        lengths = [[[40, *(draw() for _ in range(4))] for _ in range(8)] for _ in range(9)]
        lines = [{"replicas": 1, "cost": [0.04, 0.003, 0, 0.002], "lengths": x} for x in lengths]
        return suggestions(Run("", {}, [], [line | logged for line in lines], ""))

    rng = random.Random(0)

    def long_tail():
        return 1 + int(min(rng.lognormvariate(3.9, 1), 511))

    stop, kept = advice(long_tail)
    assert 1.1 < stop.gain < kept.gain and kept.keys.endswith("rollout.partial.keep_kv=true")
    assert all(forecast.gain < kept.gain for forecast in advice(lambda: 50))
    assert all(forecast.gain < stop.gain for forecast in advice(long_tail, cache=[640, 32]))
