"""Finds the weights and the recorded steps that lead to a step, and the config for their replay.

This only reads small files, so a step that cannot be replayed is refused at once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config import ActorConfig, Config, config_of, load_config, resolved_setting
from megarl.config.checks import check_layout
from megarl.config.keys import assign, flatten
from megarl.config.loading import named_keys
from megarl.record import episodes, files, updates
from megarl.record.retention import base_of
from megarl.record.updates import RecordedStep
from megarl.utils.errors import UserError

_LAYOUT_KEYS = tuple(
    f"actor.{name}"
    for name in (
        *("tensor_parallel", "pipeline_parallel", "virtual_pipeline"),
        *("context_parallel", "expert_parallel"),
    )
)
# These say where and how the update is computed, and not what it is.
_FREE_KEYS = (
    *_LAYOUT_KEYS,
    *("model.path", "model.dtype", "model.implementation", "model.lora.adapter"),
    *("actor.max_tokens_per_microbatch", "actor.recompute", "actor.optimizer_offload"),
    *("actor.share_prefixes", "actor.grouped_gemm", "actor.transformer_engine", "actor.kernels."),
    "trainer.timeout_s",
)


@dataclass(frozen=True)
class Route:
    """A route leads from some stored weights through recorded steps to the one that is asked for.

    Attributes:
        checkpoint: the folder with the weights, or None for those of `model.path`.
        start: record/start.json, if the weights are those that the run began with.
        steps: the last is the one that is asked for.
    """

    run: Path
    checkpoint: Path | None
    start: dict[str, Any] | None
    steps: list[RecordedStep]


def find_route(run: Path, step: int) -> Route:
    """Return the shortest route to a step, or raise a UserError that lists the steps with one."""
    route = _route(run, step)
    if route:
        return route
    possible = replayable_steps(run)
    if possible:
        raise UserError(
            f"step {step} of {run} cannot be replayed: that takes a checkpoint before it, and the "
            f"record of each step from there. These steps can: {as_ranges(possible)}. "
            "trainer.keep_checkpoints and trainer.record keep more."
        )
    if not (run / files.RECORD).is_dir():
        raise UserError(
            f"{run} has no record/. Give the trainer.output_dir of a run that had "
            "trainer.record.max_gb above 0."
        )
    raise UserError(f"no step of {run} has both its record and a checkpoint before it")


def find_episode(route: Route, group: int | None, sample: int | None) -> tuple[int, int] | None:
    """Check that a route's last step has trained on the episode that the user names, if any."""
    if group is None and sample is None:
        return None
    if group is None or sample is None:
        raise UserError("--group and --sample go together. `megarl inspect --step` lists both.")
    step = route.steps[-1].step
    rows = dict(episodes.episodes_by_step(route.run, [step])).get(step, [])
    if not any(
        (row["group"], row["sample"], row["in_batch"]) == (group, sample, True) for row in rows
    ):
        raise UserError(
            f"the batch of step {step} has no sample {sample} in a group {group}. "
            f"`megarl inspect --step {step}` lists its episodes."
        )
    return group, sample


def replayable_steps(run: Path) -> list[int]:
    """List the steps of a run to which there is a route."""
    reached = set(files.numbered_steps(run / "checkpoints"))
    start = _start(run)
    if start:
        reached.add(start["step"])
    steps = []
    for step in files.numbered_steps(run / files.UPDATES):
        if step - 1 in reached and updates.read_step(run, step):
            reached.add(step)
            steps.append(step)
    return steps


def as_ranges(steps: list[int]) -> str:
    """Write rising numbers as in "1-3, 7"."""
    spans: list[list[int]] = []
    for step in steps:
        if spans and spans[-1][1] == step - 1:
            spans[-1][1] = step
        else:
            spans.append([step, step])
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def replay_config(route: Route, overrides: list[str], ranks: int) -> Config:
    """Return the recorded step's config, with a layout for the ranks at hand and the user's keys.

    The run's own layout stays if it fits, and the user names no other.
    """
    given = flatten(load_config(None, overrides))
    keys = named_keys(overrides)
    for key in sorted(keys):
        if not key.startswith(_FREE_KEYS):
            raise UserError(
                f"replay computes the recorded update, so it takes no {key}. It takes the layout, "
                "the keys for memory and kernels, model.dtype, and model.path if that has moved. "
                "To train with other keys, use trainer.fork_from."
            )
    step = route.steps[-1]
    folders = {key: path for key, path in step.folders.items() if Path(path).is_dir()}
    stored = (key for key in step.settings if key not in keys and key not in folders)
    config = config_of({key: resolved_setting(step.settings, key) for key in stored} | folders)
    config.actor.transformer_engine = None  # each is then used wherever it can be
    config.actor.grouped_gemm = config.actor.grouped_gemm and None
    config.actor.max_skipped_updates = 2**31
    if keys.intersection(_LAYOUT_KEYS) or not _fits(config, ranks):
        for key in _LAYOUT_KEYS:
            assign(config, key, getattr(ActorConfig, key.removeprefix("actor.")))
    for key in keys:
        assign(config, key, given[key])
    check_layout(config.actor, config.rollout, ranks)
    return config


def _fits(config: Config, ranks: int) -> bool:
    try:
        check_layout(config.actor, config.rollout, ranks)
    except UserError:
        return False
    return True


def _start(run: Path) -> dict[str, Any] | None:
    """Describe the weights that a run began with, unless they were a checkpoint that is gone."""
    start = files.read_json(run / files.START)
    if start and start["checkpoint"] and not Path(start["checkpoint"]).is_dir():
        return None
    return start


def _route(run: Path, step: int) -> Route | None:
    base = base_of(step, files.numbered_steps(run / "checkpoints"), start=-1)
    checkpoint: Path | None = run / "checkpoints" / f"step_{base}"
    start = None
    if base < 0:
        start = _start(run)
        if start is None or start["step"] >= step:
            return None
        base = start["step"]
        checkpoint = Path(start["checkpoint"]) if start["checkpoint"] else None
    steps = []
    for number in range(base + 1, step + 1):
        recorded = updates.read_step(run, number)
        if recorded is None:
            return None
        steps.append(recorded)
    return Route(run, checkpoint, start, steps)
