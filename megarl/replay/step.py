"""Replays a route: it repeats the updates before its last step, and then takes that one apart."""

import contextlib
import math
import statistics
from collections.abc import Callable
from typing import Any

from megarl.config import Config
from megarl.distributed.world import World
from megarl.replay import tokens
from megarl.replay.parts import GradientParts
from megarl.replay.passes import LoadedStep, Pass, Update, backpropagate, load_step
from megarl.replay.route import Route
from megarl.replay.trainer import start_trainer
from megarl.trainable import Trainable


def replay(
    world: World,
    config: Config,
    route: Route,
    episode: tuple[int, int] | None,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Return what `megarl replay --json` prints; docs/debugging.md lists it. All ranks call this.

    Args:
        episode: the group and sample whose tokens are wanted.
        say: is told of the progress.
    """
    with contextlib.ExitStack() as stack:
        trainer = start_trainer(world, config, route, stack)
        unfinished: list[Pass] = []
        mismatch_before = None
        for recorded in route.steps[:-1]:
            step = load_step(trainer, route.run, recorded, unfinished)
            if recorded is route.steps[-2]:
                last = load_step(trainer, route.run, route.steps[-1], step.unfinished)
                mismatch_before = tokens.mismatch(trainer, last)
            norms = [_take(trainer, update) for update in step.updates]
            say(
                f"step {step.number}: gradient norm {_mean(norms):.6g}, "
                f"recorded {_recorded_norm(step):.6g}"
            )
            unfinished = step.unfinished

        step = load_step(trainer, route.run, route.steps[-1], unfinished)
        result: dict[str, Any] = {
            "step": step.number,
            "from_step": route.steps[0].step - 1,
            "mismatch": tokens.mismatch(trainer, step),
            "mismatch_with_earlier_weights": mismatch_before,
        }
        if episode:
            result["tokens"] = tokens.episode_tokens(trainer, route, step, episode)
        return _taken_apart(trainer, step) | result


def _taken_apart(trainer: Trainable, step: LoadedStep) -> dict[str, Any]:
    parts = GradientParts(trainer, step.sequences)
    for update in step.updates:
        parts.add(update)
        if update is not step.updates[-1]:
            _take(trainer, update)
    return {
        "grad_norm": _mean(parts.norms),
        "recorded_grad_norm": _recorded_norm(step),
        "groups": parts.table(parts.groups, ("task", "row", "group")),
        "tasks": parts.table(parts.tasks, ("task",)),
        "updates": [
            {"grad_norm": norm, "recorded_grad_norm": update.recorded_grad_norm}
            for norm, update in zip(parts.norms, step.updates, strict=True)
        ],
        "logprob_gap": parts.logprob_gap,
    }


def _take(trainer: Trainable, update: Update) -> float:
    """Repeat an update, and return its gradient norm. One that the run skipped is skipped again."""
    backpropagate(trainer, update.passes)
    if not math.isfinite(update.recorded_grad_norm):  # an overflow need not recur on these ranks
        return trainer.engine.optimizer.reduce_gradients()
    return trainer.optim_step(update.lr)["grad_norm"]


def _recorded_norm(step: LoadedStep) -> float:
    return _mean([update.recorded_grad_norm for update in step.updates])


def _mean(norms: list[float]) -> float:
    return statistics.fmean(norms) if norms else 0.0
