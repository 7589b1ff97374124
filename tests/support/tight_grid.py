"""Rollouts in the real loop around a scripted engine with a tight cache, for many kinds of lengths.

Time is counted in engine steps, and a token that is computed twice costs a share of one. All other
work is the same with and without admission, and would only bring the ratio closer to 1.
"""

from statistics import NormalDist

import numpy as np

from megarl.rollout.kv_cache import CacheSize
from tests.support.paged import PagedEngine
from tests.support.scripted import mesh_of, scripted_stream

TYPICAL = 100  # tokens of an answer
N = 8
PROMPT = 12
# Each kind's limit, and its lengths from standard normal numbers, in units of TYPICAL.
KINDS = {
    "equal": (1, lambda z: np.ones_like(z)),
    "narrow": (2, lambda z: 1 + z / 10),
    "at the limit": (1.1, lambda z: 1.7 * np.exp(0.7 * z)),
    "bimodal": (4, lambda z: np.where(z < 0.5, 0.3, 2.4) * (1 + z / 10)),
    "lognormal": (4, lambda z: 0.9 * np.exp(z / 2)),
    "long tail": (8, lambda z: -np.log(np.vectorize(NormalDist().cdf)(z))),
}


def lengths_of(kind, groups):
    """Half of the variance lies between the groups."""
    limit, shape = KINDS[kind]
    rng = np.random.default_rng(0)
    z = (rng.normal(size=(groups, 1)) + rng.normal(size=(groups, N))) / 2**0.5
    return np.clip(TYPICAL * shape(z.ravel()), 1, TYPICAL * limit).astype(int).tolist()


def counts(world, kind, fitting, caches, prefill_cost, rollouts):
    """Return each rollout's engine steps and recomputed tokens, [rollouts, 2].

    Args:
        fitting: the typical answers that a cache holds.
        caches: the caches that a batch's typical answers would fill.
        prefill_cost: None gives the engine all requests at once.
    """
    groups = round(fitting * caches / N) * world.size
    tokens = fitting * TYPICAL
    told = CacheSize(tokens if prefill_cost else 1e12, block=4)
    lengths = lengths_of(kind, groups * rollouts)
    engine = PagedEngine(lengths, n=N, prompt_length=PROMPT, cache_size=told, real_tokens=tokens)
    keys = [f"data.batch_size={groups}", f"rollout.deterministic={world.size > 1}"]
    limit = round(KINDS[kind][0] * TYPICAL)
    stream = scripted_stream(
        mesh_of(world, 1), engine, keys, n=N, limit=limit, prompt_length=PROMPT
    )
    stream.worker.prefill_cost = prefill_cost or 0
    metrics = [stream.next_batch(version).metrics for version in range(rollouts)]
    return np.array([[m["engine/steps"], m["engine/recomputed_tokens"]] for m in metrics])


def time_ratio(by_room, at_once, prefill_cost):
    weights = [1, prefill_cost]
    return float(np.sum(by_room * weights) / np.sum(at_once * weights))
