"""The learning rate is a function of the step, so a resumed run has no state to restore."""

import math

from megarl.config import ActorConfig


def rate_factor(actor: ActorConfig, step: int, steps: int) -> float:
    """Return the factor that warm-up and decay put on the learning rate in one step.

    Args:
        actor: the section with the schedule's keys.
        step: the number of the step, from 1.
        steps: the length of the schedule. A decay would reach its end one step after the last.
    """
    warmup = actor.warmup_steps or int(actor.warmup_ratio * steps)
    if step <= warmup:
        return step / warmup
    done = min((step - 1 - warmup) / max(steps - warmup, 1), 1)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return actor.min_lr_ratio + (1 - actor.min_lr_ratio) * factors[actor.lr_schedule]
