"""Admission against all requests at once, by counts: python -m tests.perf.admission_grid [SIZE ...]

A size is the number of typical answers that the cache holds. Each figure is the time by room over
the time all at once, for the first rollout, which knows no lengths, and for those after it.
"""

import sys

from megarl.distributed.watchdog import joined
from megarl.rollout.caution import CPU_PREFILL_COST, GPU_PREFILL_COST
from tests.support.tight_grid import KINDS, counts, time_ratio

LOADS = (1.5, 2.5, 6)  # the caches that a batch would fill
COSTS = {"GPU": GPU_PREFILL_COST, "CPU": CPU_PREFILL_COST}


def compare(world, kind, fitting, caches):
    rollouts = 1 + max(100 // fitting, 1)
    at_once = counts(world, kind, fitting, caches, None, rollouts)
    line = f"{kind:<13}{fitting:>4} answers x {caches:<4}"
    for device, cost in COSTS.items():
        by_room = counts(world, kind, fitting, caches, cost, rollouts)
        first = time_ratio(by_room[:1], at_once[:1], cost)
        later = time_ratio(by_room[1:], at_once[1:], cost)
        line += f"   {device} {first:.2f} {later:.2f}"
    return line


if __name__ == "__main__":
    with joined(600, generates=False) as world:
        for fitting in map(int, sys.argv[1:] or (24, 100, 300)):
            for kind in KINDS:
                for caches in LOADS:
                    world.say(compare(world, kind, fitting, caches))
