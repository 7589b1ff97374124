"""The learning rate is a function of the step, so a resumed run has no state to restore."""

import math

from megarl.config import ActorConfig


def rate_factor(actor: ActorConfig, step: int, steps: int) -> float:
    """The factor on the learning rate in `step` (from 1) of `steps`: warm-up, then the decay.

    A decay would reach 0 one step after the last.
    """
    if step <= actor.warmup_steps:
        return step / actor.warmup_steps
    done = min((step - 1 - actor.warmup_steps) / max(steps - actor.warmup_steps, 1), 1)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[actor.lr_schedule]
