"""Balances sequences over ranks and micro-batches by their tokens (verl's `use_dynamic_bsz`).

Neighbours in a prefix tree (prefixes.py) are first joined into bundles, whose common tokens are
computed once, and the bundles are then dealt out. Sequences that must stay together are always in
one bundle. With `counts_shared` false, every sequence counts in full.
"""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from megarl.distributed.prefixes import KEYS_PER_TOKEN, Walk, subtree
from megarl.types import SequenceInfo

BUNDLES_PER_RANK = 4  # smaller bundles balance better, larger ones repeat fewer prefixes
# A bundle of at most this many times its common prefix has parts that cost almost as much as it.
MOSTLY_SHARED = 1.5


class Bundle(NamedTuple):
    cost: int  # the tokens that pass through the model
    places: range  # in the walk


def dp_shards(walk: Walk, dp_size: int, counts_shared: bool = True) -> list[list[SequenceInfo]]:
    """Return the sequences that each data-parallel rank trains on. A shard may be empty."""
    savings = _savings(walk, counts_shared)
    limit = _total_cost(walk, savings) / (dp_size * BUNDLES_PER_RANK)
    parts = _deal(_bundles(walk, savings, limit, math.inf), dp_size)
    return [[walk[place] for bundle in part for place in bundle.places] for part in parts]


def micro_batches(
    walk: Walk, budget: int, wanted: int, counts_shared: bool = True, stretches: bool = False
) -> list[Walk]:
    """Split a shard into micro-batches of at most `budget` tokens, each a prefix tree.

    What is larger than the budget and cannot be split gets a micro-batch of its own.

    Args:
        wanted: the fewest micro-batches to make, if there are enough sequences.
        stretches: lets sequences that are mostly one common prefix exceed the budget together.
    """
    savings = _savings(walk, counts_shared)
    hard_limit = math.inf if stretches else budget
    bundles = _bundles(walk, savings, budget, hard_limit)
    if len(bundles) < wanted:
        limit = min(_total_cost(walk, savings) / wanted, budget)
        bundles = _bundles(walk, savings, limit, hard_limit)

    oversized = [[bundle] for bundle in bundles if bundle.cost > budget]
    fitting = [bundle for bundle in bundles if bundle.cost <= budget]
    count = max(math.ceil(_cost(fitting) / budget), wanted - len(oversized), 1)
    while any(_cost(part) > budget for part in _deal(fitting, count)):
        count += 1 + count // 16

    parts = oversized + [part for part in _deal(fitting, count) if part]
    if not parts:  # a rank without sequences still has to take part in the step's collectives
        return [[]]
    return [list(subtree(walk, [bundle.places for bundle in part])) for part in parts]


def _savings(walk: Walk, counts_shared: bool) -> list[int]:
    """Return how many tokens each sequence saves by sharing a prefix with the one before it.

    It still pays for its own copy of the shared keys.
    """
    if not counts_shared:
        return [0] * len(walk)
    return [min(s.shared, s.length - 1 - s.length // KEYS_PER_TOKEN) for s in walk]


def _total_cost(walk: Walk, savings: list[int]) -> int:
    return sum(s.length - 1 for s in walk) - sum(savings)  # a last token is only ever a target


def _cost(bundles: Iterable[Bundle]) -> int:
    return sum(bundle.cost for bundle in bundles)


def _bundles(walk: Walk, savings: list[int], limit: float, hard_limit: float) -> list[Bundle]:
    """Join sequences with common prefixes into bundles of up to `limit` tokens, longest first.

    Bundles that are mostly one common prefix may grow to `hard_limit`.
    """
    # How strongly each sequence holds on to the one before it.
    bonds: list[float] = [sequence.shared for sequence in walk]
    for place in range(1, len(walk)):
        if walk[place].stays_with and walk[place].stays_with == walk[place - 1].stays_with:
            bonds[place] = math.inf

    # Each bundle's cost and stop are kept at its first place, and its start at its last place.
    costs = [sequence.length - 1 for sequence in walk]
    starts = list(range(len(walk)))
    stops = list(range(1, len(walk) + 1))
    for place in sorted(range(1, len(walk)), key=bonds.__getitem__, reverse=True):
        if not bonds[place]:
            break
        start = starts[place - 1]
        stop = stops[place]
        cost = costs[start] + costs[place] - savings[place]
        fits = cost <= limit or cost <= min(MOSTLY_SHARED * savings[place], hard_limit)
        if fits or bonds[place] == math.inf:
            costs[start] = cost
            stops[start] = stop
            starts[stop - 1] = start

    bundles = []
    start = 0
    while start < len(walk):
        bundles.append(Bundle(costs[start], range(start, stops[start])))
        start = stops[start]
    return bundles


def _deal(bundles: list[Bundle], count: int) -> list[list[Bundle]]:
    """Split bundles of sequences into `count` parts of even load, greedily and largest first."""
    parts: list[list[Bundle]] = [[] for _ in range(count)]
    loads = [(0, part) for part in range(count)]
    for bundle in sorted(bundles, key=lambda bundle: -bundle.cost):
        load, part = loads[0]
        parts[part].append(bundle)
        heapq.heapreplace(loads, (load + bundle.cost, part))
    return parts
