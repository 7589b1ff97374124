"""The forecast of the KV cache, against worked examples and against lengths that are drawn."""

import numpy as np
import pytest

from megarl.rollout.cache_forecast import Demand, prefix_of, room_needed, times_until
from megarl.rollout.dealer import pair_up
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.survival import LengthMoments, Survival, remember

SIZE = CacheSize(1000, block=16)


def survival_of(lengths, limit):
    survival = Survival(limit)
    survival.add(lengths)
    return survival


def test_unfinished_episodes_count_as_far_as_they_have_come():
    """Those that have ended are, on their own, less than half as long as the true mean of 300."""
    rng = np.random.default_rng(0)
    lengths = rng.geometric(1 / 300, 4000)
    ages = rng.integers(0, 600, 4000)
    survival = survival_of(lengths[lengths <= ages], 4096)
    chances = survival.going_on(np.append(0, ages[lengths > ages]), np.array([0, 100, 300]))
    assert chances[0] == pytest.approx(np.exp([0, -1 / 3, -1]), abs=0.02)


def test_the_forecast_is_close_to_the_cache_that_drawn_answers_fill():
    rng = np.random.default_rng(0)
    history, answers = np.minimum(rng.lognormal(6, 0.6, (2, 4000)), 2000).round()
    times = times_until(2000)
    demands = [Demand("task", 100, 0, 2000)] * len(answers)
    needed = room_needed(demands, CacheSize(), {"task": survival_of(history, 2000)}, times)[-1]
    filled = [(100 + time) * np.sum(answers >= time) for time in range(2000)]
    assert 0.98 < needed.max() / max(filled) < 1.04


def test_a_prompt_counts_once_for_its_group_and_a_system_prompt_once_for_all():
    system = list(range(64))
    first, second = (prefix_of([*system, *[token] * 33], (), SIZE) for token in (1, 2))
    demands = [Demand("task", 97, 0, 10, prefix) for prefix in (first, first, second, second)]
    now = room_needed(demands, SIZE, {"task": Survival(10)}, times_until(10))[:, 0]
    assert now.tolist() == [96 + 16, 96 + 32, 128 + 48, 128 + 64]
    assert not set(first) & set(prefix_of([*system, *[1] * 33], ("an image",), SIZE))
    assert prefix_of(system, (), SIZE._replace(shares_prefixes=False)) == ()


def test_a_request_grows_only_to_its_own_limit():
    survival = {"task": survival_of([5000] * 10_000, 5000)}
    (needed,) = room_needed([Demand("task", 60, 0, 100)], SIZE, survival, times_until(5000))
    assert needed.max() == pytest.approx(160, rel=0.01) and needed[-1] == 0


def test_the_moments_are_those_of_all_lengths_so_far():
    moments = LengthMoments()
    assert (moments.mean, moments.deviation) == (0, 0)
    moments.add([2, 4, 4, 4])
    moments.add([5, 5, 7, 9])
    assert (moments.mean, moments.deviation) == (5, 2)


def test_the_history_keeps_the_latest_lengths_and_a_part_of_many():
    history = {}
    for first in (0, 1000, 2000):
        remember(history, "task", range(first, first + 1000))
    assert history["task"][12:] == list(range(1000, 3000, 4)) and len(history["task"]) == 512


def test_replicas_take_turns_in_giving_and_taking_groups():
    assert pair_up([-3, 1, 0, -1, 30000]) == [(0, 1), (3, 4), (0, 4), (0, 4)]
    assert pair_up([-3, 1, -2]) == [(0, 1)]
    assert pair_up([-3, 0]) == []
