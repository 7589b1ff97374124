"""Forecasts how full the KV cache will get if given requests run side by side. The code is pure.

Each engine step adds a token to every request that has not ended. The forecast is not the worst
case, but the mean. caution.py chooses how far ahead to look, and the margin for chance.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.survival import Survival

_FIRST_TIME = 8  # engine steps from now
_TIME_RATIO = 1.25  # of one forecast time to the one before


class Demand(NamedTuple):
    """A demand is one sequence's claim on the KV cache, now and as it grows."""

    task: str
    length: int
    sampled: int  # by its episode so far
    left: int  # the most tokens that it may still sample
    prefix: tuple[int, ...] = ()  # from `prefix_of`


def prefix_of(prompt: Sequence[int], salt: object, size: CacheSize) -> tuple[int, ...]:
    """Hash each block that a prompt can share, together with all before it, as vLLM does."""
    hashes = [hash(salt)]
    for start in range(0, size.shared_tokens(len(prompt)), size.block):
        hashes.append(hash((hashes[-1], *prompt[start : start + size.block])))
    return tuple(hashes[1:])


def times_until(limit: float) -> np.ndarray:
    """Return the engine steps from now, up to `limit`, at which the cache is forecast."""
    count = math.ceil(math.log(max(limit / _FIRST_TIME, 1), _TIME_RATIO))
    return np.concatenate([[0], limit / _TIME_RATIO ** np.arange(count, -1, -1)]).round()


def room_needed(
    demands: Sequence[Demand], size: CacheSize, survival: Mapping[str, Survival], times: np.ndarray
) -> np.ndarray:
    """Return the room that the first one, two and so on of the demands need, [demands, times]."""
    tasks, lengths, sampled, left, prefixes = zip(*demands, strict=True)
    goes_on = np.empty((len(demands), len(times)))
    for task in dict.fromkeys(tasks):
        rows = [row for row, each in enumerate(tasks) if each == task]
        goes_on[rows] = survival[task].going_on(np.array(sampled)[rows], times)
    # A sequence that reaches its limit between two times counts at the later one with that length.
    most = np.array(left)[:, None]
    goes_on[:, 1:] *= times[:-1] < most

    shared = np.array([len(prefix) for prefix in prefixes]) * size.block
    own = np.array(lengths) - shared
    grown = size.footprint(own[:, None] + np.minimum(times, most))
    mean = goes_on * grown
    _add_shared_blocks(mean, goes_on, prefixes, size)
    return np.asarray(mean.cumsum(axis=0))


def _add_shared_blocks(
    room: np.ndarray, goes_on: np.ndarray, prefixes: Sequence[tuple[int, ...]], size: CacheSize
) -> None:
    """Add each prompt's shared blocks to the room of the first demand that has them.

    They stay for as long as any sample of that prompt goes on.

    Args:
        room, goes_on: [demands, times].
    """
    rows_of: dict[int, list[int]] = {}  # by the last hash, which stands for the whole prefix
    for row, prefix in enumerate(prefixes):
        if prefix:
            rows_of.setdefault(prefix[-1], []).append(row)
    if not rows_of:
        return
    firsts = [rows[0] for rows in rows_of.values()]
    seen: set[int] = set()
    totals = [0]
    for row in firsts:
        seen.update(prefixes[row])
        totals.append(len(seen))
    blocks_room = size.footprint(np.diff(totals) * size.block) - size.state

    by_prompt = [row for rows in rows_of.values() for row in rows]
    starts = np.cumsum([0, *map(len, rows_of.values())])[:-1]
    all_have_ended = np.multiply.reduceat(1 - goes_on[by_prompt], starts)
    room[firsts] += blocks_room[:, None] * (1 - all_have_ended)
