"""Weighs the room in the KV cache that stands idle against the prefills that follow preemptions.

Both cost time. An engine that never preempts runs answers of equal length in waves, which leave the
cache half empty. One that starts whatever fits computes half of its tokens twice. The rules here
lie between the two. Their constants come from simulations like tests/perf/admission_grid.py.
"""

import math
from typing import NamedTuple

# A prefilled token's time over the fixed time of an engine step. A fitted value would let the clock
# decide. A higher true value only adds to the gain, so the CPU's is that of a very small model.
CPU_PREFILL_COST = 1 / 64
GPU_PREFILL_COST = 1 / 512  # an estimate for a 7B model

_SHORTEST_HORIZON = 8  # engine steps
_MOST_HEADROOM = 1.25  # horizons, for a single request
_DEAR_REFILL = 1 / 3  # of a mean answer's steps; a cheaper refill gets less headroom


class Caution(NamedTuple):
    """Says how much room a replica keeps for the growth of its requests.

    Attributes:
        refill_steps: the engine steps that take as long as a prefill of the whole cache.
        mean, deviation: of the answers' lengths. Both are 0 until an answer has ended.
    """

    refill_steps: float
    mean: float
    deviation: float

    @property
    def horizon(self) -> float:
        """Return for how many engine steps the cache must be forecast to hold a new request.

        Where lengths differ, a request that waits soon gets the room of one that has ended. Where
        they are equal it waits for a whole wave, which pays only if prefills are dear. Even then
        half an answer is enough, since the first wave's preemptions stagger all later waves.
        """
        return max(self.deviation / 2, min(self.refill_steps, self.mean) / 2, _SHORTEST_HORIZON)

    def headroom(self, running: int) -> float:
        """Return the tokens that must stay free when vLLM starts or resumes a request.

        Without them it would resume a request and preempt it again at once. They absorb the random
        swings of the cache's use, which grow with the root of the number of running requests.
        """
        share = min(self.refill_steps / max(_DEAR_REFILL * self.mean, 1), 1)
        return share * _MOST_HEADROOM * self.horizon * math.sqrt(running)
