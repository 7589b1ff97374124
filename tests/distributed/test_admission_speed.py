"""Admission against giving the engine all requests at once, by engine steps and second prefills."""

import pytest

from megarl.rollout.caution import CPU_PREFILL_COST, GPU_PREFILL_COST
from tests.support.tight_grid import KINDS, counts, time_ratio

CLEARLY_SLOWER = 1.05


def ratios(ranks, kind, fitting, caches, *costs):
    """Return the time ratios of a first rollout and of a second one, for each prefill cost."""
    (at_once,) = ranks(1).run(counts, kind, fitting, caches, None, rollouts=2)
    assert at_once[:, 1].any()  # the cache is the limit
    found = []
    for cost in costs:
        (by_room,) = ranks(1).run(counts, kind, fitting, caches, cost, rollouts=2)
        found += [time_ratio(*pair, cost) for pair in zip(by_room, at_once, strict=True)]
    return found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fitting", "caches"), [(24, 2.5), pytest.param(100, 6, marks=pytest.mark.slow)]
)
def test_no_kind_of_lengths_is_clearly_slower(ranks, kind, fitting, caches):
    found = ratios(ranks, kind, fitting, caches, GPU_PREFILL_COST, CPU_PREFILL_COST)
    assert max(found) < CLEARLY_SLOWER


def test_a_few_equal_answers_too_many_do_not_wait_for_a_second_wave(ranks):
    """Held back until the others end, they would add half to the steps."""
    assert max(ratios(ranks, "equal", 160, 1.3, GPU_PREFILL_COST)) < CLEARLY_SLOWER


def test_it_is_faster_where_prefills_are_dear(ranks):
    first, second = ratios(ranks, "at the limit", 48, 5, CPU_PREFILL_COST)
    assert first < 1 and second < 0.9
