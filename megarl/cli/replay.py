"""`megarl replay` computes a recorded step again, and says which groups made its gradient."""

import contextlib
import math
import sys
from typing import Any

from megarl.cli.tables import as_json, as_table
from megarl.config import Config
from megarl.distributed.world import World
from megarl.replay.route import Route
from megarl.replay.step import replay

_GROUPS_SHOWN = 10
_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}  # of the gradient norm
_TOKEN_COLUMNS = ("position", "text", "engine_logprob", "trainer_logprob", "entropy", "weight")


def run(
    config: Config, world: World, route: Route, episode: tuple[int, int] | None, in_json: bool
) -> None:
    """Replay a route's last step, and print the result on rank 0. Progress goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr):
        source = route.checkpoint or config.model.path
        world.say(f"replaying from {source} to step {route.steps[-1].step}")
        result = replay(world, config, route, episode, world.say)
        warning = _why_it_differs(result, config, route)
        if warning:
            world.say(f"warning: the gradient norm is not the recorded one. {warning}")
    if world.rank == 0:
        print(as_json(result) if in_json else _as_text(result), flush=True)


def _as_text(result: dict[str, Any]) -> str:
    lines = [
        f"step {result['step']}: gradient norm {result['grad_norm']:.6g}, recorded "
        f"{result['recorded_grad_norm']:.6g}. Log-probs are within {result['logprob_gap']:.1g} of "
        "the recorded ones."
    ]
    if not result["updates"]:
        lines = [f"step {result['step']} did not update the policy"]
    lines += _on_mismatch(result["mismatch"], result["mismatch_with_earlier_weights"])

    groups = result["groups"]
    lines += ["", _with_shares(groups[:_GROUPS_SHOWN], ("task", "row", "group"))]
    if len(groups) > _GROUPS_SHOWN:
        lines.append(f"and {len(groups) - _GROUPS_SHOWN} smaller groups, which --json lists")
    if len(result["tasks"]) > 1:
        lines += ["", _with_shares(result["tasks"], ("task",))]
    if "tokens" in result:
        quoted = (token | {"text": repr(token["text"])} for token in result["tokens"])
        lines += ["", as_table(quoted, _TOKEN_COLUMNS)]
    return "\n".join(lines)


def _with_shares(parts: list[dict[str, Any]], names: tuple[str, ...]) -> str:
    rows = (part | {"share": f"{part['share']:z.1%}"} for part in parts)
    return as_table(rows, (*names, "grad_norm", "share"))


def _on_mismatch(now: float | None, before: float | None) -> list[str]:
    if now is None:
        return []
    lines = [f"mismatch: the engine's probabilities differ from the trainer's by {now:.2g}"]
    if before is not None and before < now / 2:
        lines.append(
            f"They differ by only {before:.2g} from those of the step before, so the engine "
            "sampled from old weights: it missed a weight sync."
        )
    return lines


def _why_it_differs(result: dict[str, Any], config: Config, route: Route) -> str | None:
    recorded = route.steps[-1].settings
    dtypes = {config.model.dtype, recorded["model.dtype"]}
    tolerance = _TOLERANCES["float32" if dtypes == {"float32"} else "bfloat16"]
    norms = (result["grad_norm"], result["recorded_grad_norm"])
    if math.isclose(*norms, rel_tol=tolerance) or not any(map(math.isfinite, norms)):
        return None
    if config.actor.moe_balance_coef:
        return "The experts' balancing loss depends on the micro-batches, and so on the layout."
    if any(step.settings != recorded for step in route.steps):
        return "A resume on the way to this step has changed keys of the model or the actor."
    return (
        "Rounding differs between devices, precisions and layouts, and adds up from step to step. "
        "If it is more than that, the run's hardware or kernels computed another gradient."
    )
