"""The pool's promises, under any order in which groups finish, pause and are filtered."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.rollout.scheduler import RolloutScheduler, SchedulerRules, State
from megarl.utils.errors import UserError


@settings(max_examples=300)
@given(
    batch=st.integers(1, 6),
    extra=st.integers(0, 20),
    max_age=st.integers(0, 4),
    budgeted=st.booleans(),
    replicas=st.integers(1, 9),
    drop_rate=st.sampled_from([0, 0.3, 0.8]),
    youngest_first=st.booleans(),
    seed=st.integers(0, 999),
)
def test_promises(batch, extra, max_age, budgeted, replicas, drop_rate, youngest_first, seed):
    rng = random.Random(seed)
    pool = RolloutScheduler(
        SchedulerRules(batch, batch + extra, max_age, rng.randint(0, batch), budgeted), replicas
    )
    start_version, trained, dropped = {}, [], []
    for version in range(10):
        plan, running = pool.begin(version), []
        while not plan.stop:
            assert not set(plan.start) & set(running)
            running += plan.start
            assert 0 < len(running) <= batch + extra, "stalled, or over the limit"
            start_version = dict.fromkeys(plan.start, version) | start_version
            rng.shuffle(running)
            if youngest_first:
                running.sort()
            events = []
            for _ in range(rng.randint(1, min(3, len(running)))):
                group = running.pop()
                if pool.entries[group].capped and rng.random() < 0.6:
                    events.append((group, State.PAUSED))
                elif rng.random() < drop_rate:
                    events.append((group, State.DROPPED))
                    dropped.append(group)
                else:
                    events.append((group, State.ACCEPTED))
            pool.record(events)
            plan = pool.plan()

        accepted = sorted(i for i, e in pool.entries.items() if e.state is State.ACCEPTED)
        taken = pool.take_batch()
        assert taken == accepted[:batch] and len(taken) == batch
        assert all(version - start_version[group] <= max_age for group in taken)
        trained += taken
        assert sorted([*trained, *dropped, *pool.entries]) == list(range(pool.cursor))
        assert (pool.trained, pool.dropped) == (len(trained), len(dropped))


def test_new_groups_go_to_the_least_busy_replica():
    pool = RolloutScheduler(
        SchedulerRules(batch_size=4, in_flight=4, max_age=1, refills=1), replicas=2
    )
    assert [pool.entries[i].replica for i in pool.begin(0).start] == [0, 1, 0, 1]
    pool.record([(1, State.ACCEPTED), (3, State.DROPPED)])
    assert [pool.entries[i].replica for i in pool.plan().start] == [1, 1]


def test_draws_are_bounded():
    pool = RolloutScheduler(SchedulerRules(batch_size=2, in_flight=2, max_dropped=5), replicas=1)
    plan = pool.begin(0)
    with pytest.raises(UserError, match=r"dropped 6 groups .* accepted 0 of the 2"):
        for _ in range(3):
            pool.record((group, State.DROPPED) for group in plan.start)
            plan = pool.plan()
