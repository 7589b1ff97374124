"""Each task keeps its share of the batches, however slow it is and whatever the filter drops."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.rollout import status_sync
from megarl.rollout.scheduler import SchedulerRules, State
from megarl.rollout.task_scheduler import TaskScheduler
from megarl.tasks.mix import batch_shares

WEIGHTS = st.lists(st.sampled_from([0.1, 0.25, 1, 2, 3, 7, 40]), min_size=1, max_size=5)


@settings(max_examples=200)
@given(WEIGHTS, st.integers(1, 12))
def test_shares_hold_within_one_group_in_each_step_and_overall(weights, batch):
    totals = [0] * len(weights)
    steps = list(itertools.islice(batch_shares(weights, totals, batch), 40))
    for step, sizes in enumerate(steps, 1):
        assert sum(sizes) == batch
        assert next(batch_shares(weights, totals, batch)) == sizes, "a resume would differ"
        totals = [total + size for total, size in zip(totals, sizes, strict=True)]
        for weight, size, total in zip(weights, sizes, totals, strict=True):
            exact = batch * weight / sum(weights)
            assert abs(size - exact) < 1 and abs(total - step * exact) <= 1


def run_steps(scheduler, steps, rng, drop_rate=0.0):
    """Groups of the first task always end last. Returns the batches, and each group's age."""
    tasks, born, batches, ages = len(scheduler.tasks), {}, [], []
    for version in range(steps):
        plan, running = scheduler.begin(version), []
        while not plan.stop:
            running += plan.start
            born = dict.fromkeys(plan.start, version) | born
            rng.shuffle(running)
            running.sort(key=lambda group: group % tasks > 0)
            state = State.DROPPED if rng.random() < drop_rate else State.ACCEPTED
            message = status_sync.encode([(running.pop(), state)], False, scheduler.spans)
            scheduler.record(status_sync.decode(message, scheduler.spans).events)
            plan = scheduler.plan()
        batches.append(scheduler.take_batch())
        ages += [version - born[group] for group in batches[-1]]
    return batches, ages


@settings(max_examples=100)
@given(WEIGHTS, st.integers(1, 8), st.integers(0, 3), st.sampled_from([0, 0.5]), st.integers(0, 99))
def test_a_slow_task_keeps_its_share_and_its_age_limit(weights, batch, max_age, drop_rate, seed):
    rules = SchedulerRules(batch, 2 * batch, max_age, refills=batch // 4)
    batches, ages = run_steps(TaskScheduler(rules, 3, weights), 8, random.Random(seed), drop_rate)
    shares = batch_shares(weights, [0] * len(weights), batch)
    for groups, sizes in zip(batches, shares, strict=False):
        tasks = [group % len(weights) for group in groups]
        assert [tasks.count(task) for task in range(len(weights))] == sizes
    assert max(ages) <= max_age
    assert len(set(itertools.chain(*batches))) == 8 * batch


@settings(max_examples=100)
@given(WEIGHTS, st.integers(1, 8), st.integers(0, 3), st.booleans(), st.integers(0, 99))
def test_shares_and_ages_hold_where_replicas_have_little_room(
    weights, batch, max_age, budget, seed
):
    rng = random.Random(seed)
    rules = SchedulerRules(batch, 3 * batch, max_age, budgeted=budget and max_age > 0)
    scheduler = TaskScheduler(rules, 3, weights)
    shares = batch_shares(weights, [0] * len(weights), batch)
    for version in range(8):
        plan = scheduler.begin(version, [0, 0, 0])
        running = list(plan.start)
        while not plan.stop:
            assert running or scheduler.waiting, "stalled"
            if running:
                group = running.pop(rng.randrange(len(running)))
                pauses = scheduler.entry(group).capped and rng.random() < 0.5
                scheduler.record([(group, State.PAUSED if pauses else State.ACCEPTED)])
            rooms = [rng.choice([-1, 0, 0, 1, 2]) for _ in range(3)]
            known = scheduler.entries
            plan = scheduler.plan(rooms)
            running += plan.start
            dealt = [scheduler.entry(group).replica for group in plan.start if group not in known]
            for replica, room in enumerate(rooms):
                assert dealt.count(replica) <= max(room, 0)
                assert dealt.count(replica) >= room or not scheduler.waiting
        entries = scheduler.entries
        groups = scheduler.take_batch()
        assert all(version - entries[group].start_version <= max_age for group in groups)
        tasks = [group % len(weights) for group in groups]
        assert [tasks.count(task) for task in range(len(weights))] == next(shares)


def test_tasks_share_little_room_as_they_share_the_batch():
    scheduler = TaskScheduler(SchedulerRules(8, 24, max_age=2), 1, [3, 1])
    started = scheduler.begin(0, [1]).start
    for _ in range(7):
        started += scheduler.plan([1]).start
    assert [group % 2 for group in started] == [0, 1, 0, 0, 0, 1, 0, 0]


@given(st.integers(1, 5), st.integers(1, 6), st.integers(1, 3), st.integers(0, 99))
def test_an_epoch_under_partial_rollout_trains_each_row_once(batch, steps, max_age, seed):
    scheduler = TaskScheduler(SchedulerRules(batch, 2 * batch, max_age, refills=batch), 2)
    scheduler.last_step = steps
    batches, _ = run_steps(scheduler, steps, random.Random(seed))
    assert sorted(itertools.chain(*batches)) == list(range(batch * steps))
