"""The learning rate is a function of the step, so a resumed run has no state to restore."""

import math

from megarl.config import ActorConfig


def rate_factor(actor: ActorConfig, step: int, steps: int) -> float:
    """The factor on the learning rate in `step` (from 1) of `steps`: warm-up, then the decay.

    A decay would reach its end one step after the last.
    """
    warmup = actor.warmup_steps or int(actor.warmup_ratio * steps)
    if step <= warmup:
        return step / warmup
    done = min((step - 1 - warmup) / max(steps - warmup, 1), 1)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return actor.min_lr_ratio + (1 - actor.min_lr_ratio) * factors[actor.lr_schedule]
