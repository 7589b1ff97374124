"""`oversample=auto` in a closed loop, with the simulator in the engine's place."""

import json
import random
from dataclasses import asdict

import pytest

from megarl.config import PartialConfig
from megarl.rollout.cost_model import TYPICAL_GPU_COST, Cost
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.scheduler import training_rules
from megarl.rollout.simulation import Simulation
from megarl.rollout.tuner import OversampleTuner, TunerState

LATENCY, COMPUTE = Cost(1, 0.02, 0, 0.01), Cost(0, 1, 0, 0.5)
_rng = random.Random(0)
LONG_TAIL = [[30, *(1 + int(_rng.expovariate(1 / 135)) for _ in range(4))] for _ in range(400)]
EVEN = [[30, *(_rng.randint(98, 102) for _ in range(4))] for _ in range(400)]


def tuner_for(limit=0.5, keep_kv=False, batch=4, mode="stop", replicas=1, assumed_cost=None):
    partial = PartialConfig(mode, 4, "auto", keep_kv, limit)
    return OversampleTuner(training_rules(batch, partial), partial, replicas, 100, assumed_cost)


def drive(tuner, lengths, cost, steps=24, keep_kv=False, constant=()):
    """Each step's rules, and what came of them."""
    simulation = Simulation(tuner.rules(), 1, lengths, cost, keep_kv, constant=constant)
    simulation.step_budget, chosen, done = 100, [], []
    for step in simulation.steps(steps):
        chosen.append(simulation.rules)
        done.append(step)
        trained, dropped = ([*map(simulation.of, ids)] for ids in (step.groups, step.dropped))
        tuner.observe(trained, dropped, step.stale_tokens, cost)
        simulation.rules = tuner.rules()
    return chosen, done


def speed_and_stale(steps):
    tokens = sum(step.tokens for step in steps)
    return tokens / sum(s.seconds for s in steps), sum(s.stale_tokens for s in steps) / tokens


@pytest.mark.parametrize(
    ("limit", "keep_kv", "mode", "gain"),
    [
        (0.25, False, "stop", 1.1),
        (0.5, False, "stop", 1.4),
        (0.9, True, "stop", 2.3),
        (0.7, False, "budget", 1.3),
    ],
)
def test_it_uses_the_stale_share_that_it_may_and_no_more(limit, keep_kv, mode, gain):
    _, steps = drive(tuner_for(limit, keep_kv, mode=mode), LONG_TAIL, LATENCY, keep_kv=keep_kv)
    speed, stale = speed_and_stale(steps[4:])
    plain, _ = Simulation(training_rules(4, PartialConfig()), 1, LONG_TAIL, LATENCY).outcome(24, 4)
    assert limit - 0.1 < stale <= limit and speed > gain * plain


@pytest.mark.parametrize(
    ("lengths", "cost", "limit"),
    [(LONG_TAIL, COMPUTE, 0.9), (LONG_TAIL, LATENCY, 0), (EVEN, Cost(1, 0.5, 0, 0.5), 0.5)],
)
@pytest.mark.parametrize("mode", ["stop", "budget"])
def test_it_is_plain_rollout_where_nothing_is_to_be_won(lengths, cost, limit, mode):
    _, steps = drive(tuner_for(limit, mode=mode), lengths, cost, steps=8)
    assert [step.groups for step in steps] == [[*range(n, n + 4)] for n in range(0, 32, 4)]
    assert not any(step.stale_tokens for step in steps)


def test_a_costly_prefill_matters_only_without_the_kept_cache():
    def widest(keep_kv):
        tuner = tuner_for(keep_kv=keep_kv)
        chosen, _ = drive(tuner, LONG_TAIL, Cost(1, 0.02, 0, 1), steps=6, keep_kv=keep_kv)
        return max(rules.in_flight for rules in chosen)

    assert widest(False) == 4 < widest(True)


def test_it_goes_back_to_plain_when_the_tail_disappears():
    tuner, cost = tuner_for(batch=32), Cost(1, 0.05, 0, 0.05)
    before, _ = drive(tuner, LONG_TAIL, cost, steps=4)
    after, _ = drive(tuner, EVEN, cost, steps=14)
    assert before[-1].in_flight > 32 == after[-1].in_flight


def test_groups_that_the_filter_drops_are_a_reason_to_oversample():
    def last(constant):
        return drive(tuner_for(), EVEN, Cost(1, 0.1, 0, 0.1), 5, constant=constant)[0][-1].in_flight

    assert last(()) == 4 < last({place for place in range(400) if place * 7 % 11 < 7})


def test_a_large_batch_on_many_replicas_is_bound_by_latency_and_on_one_is_not():
    def after_a_step(replicas):
        tuner = tuner_for(batch=400, replicas=replicas)
        tuner.observe(LONG_TAIL, [], 0, Cost(1, 0.3, 0, 0.3))
        return tuner.rules().in_flight

    assert after_a_step(1) == 400 < after_a_step(100) <= 5 * 400


def test_an_assumed_cost_hides_the_measured_one():
    tuners = [tuner_for(assumed_cost=TYPICAL_GPU_COST) for _ in range(2)]
    for tuner, cost in zip(tuners, (LATENCY, COMPUTE), strict=True):
        tuner.observe(LONG_TAIL[:4], [], 0, cost)
    assert tuners[0].state == tuners[1].state and tuners[1].rules().in_flight > 4


def test_its_state_decides_all_and_fits_another_batch_size():
    first, second, larger = tuner_for(), tuner_for(), tuner_for(batch=8)
    drive(first, LONG_TAIL, LATENCY, steps=6)
    for other in (second, larger):
        other.restore(TunerState(**json.loads(json.dumps(asdict(first.state)))))
    assert drive(first, LONG_TAIL, LATENCY, 12)[0] == drive(second, LONG_TAIL, LATENCY, 12)[0]
    assert larger.rules().in_flight > larger.rules().batch_size == 8


@pytest.mark.parametrize("replicas", [1, 2])
def test_it_keeps_no_more_groups_in_flight_than_the_kv_cache_is_good_for(replicas):
    def choice(tokens):
        tuner = tuner_for(0.9, keep_kv=True, batch=4 * replicas, replicas=replicas)
        tuner.observe(LONG_TAIL[:64], [], 0, LATENCY, CacheSize(tokens, 16))
        resumed = tuner_for(0.9, keep_kv=True, batch=4 * replicas, replicas=replicas)
        resumed.restore(TunerState(**json.loads(json.dumps(asdict(tuner.state)))))
        assert resumed.rules() == tuner.rules()
        return tuner.rules().in_flight / (4 * replicas)

    assert 1 < choice(2000) < 3 < choice(10**6)
