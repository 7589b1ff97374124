"""Lists the parallel layouts that a job could take, and finds the fastest settings of each."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from megarl.config import Config
from megarl.config.checks import check_layout
from megarl.models import fit
from megarl.planning import step_time, trainer_memory
from megarl.planning.budget import Budget, budget_of
from megarl.planning.shape import JobShape
from megarl.utils.errors import UserError

_PARALLEL_KEYS = (
    "actor.tensor_parallel",
    "actor.pipeline_parallel",
    "actor.virtual_pipeline",
    "actor.context_parallel",
    "actor.expert_parallel",
)
_BUDGET_KEY = "actor.max_tokens_per_microbatch"
_SAVING_KEYS = ("actor.recompute", "actor.optimizer_offload")
_ENGINE_KEY = "rollout.tensor_parallel"
KEYS = (*_PARALLEL_KEYS, _BUDGET_KEY, *_SAVING_KEYS, _ENGINE_KEY)
_TOKEN_BUDGETS = (4096, 8192, 16384)
_BUDGET_UNIT = 1024


class Plan(NamedTuple):
    """Holds a job at one layout with its memory, and the modelled seconds of a step."""

    budget: Budget
    step_seconds: float

    @property
    def keys(self) -> dict[str, Any]:
        """Return the config keys that give a job this layout, whatever it had before."""
        job = self.budget.job
        return {key: _value(job, key) for key in KEYS if job.has_engine or key != _ENGINE_KEY}


def fitting_plans(
    job: JobShape, fixed: Collection[str], gpu_bytes: float, ranks_per_node: int
) -> list[Plan]:
    """Return the fastest plan that fits for each parallel layout of the trainer, the fastest first.

    Args:
        fixed: those of `KEYS` that keep the value which the job has.
    """

    def varied(base: JobShape, options: dict[str, list[Any]]) -> Iterator[JobShape]:
        free = {key: values for key, values in options.items() if key not in fixed}
        for values in itertools.product(*free.values()):
            yield _with_keys(base, dict(zip(free, values, strict=True)))

    divisors = [size for size in range(1, job.ranks + 1) if job.ranks % size == 0]
    engine_sizes = [size for size in divisors if _is_allowed(_check_engine, job, size)]
    parallel = dict.fromkeys(_PARALLEL_KEYS, divisors) | {"actor.virtual_pipeline": [1, 2]}
    if not job.actor.experts:
        parallel["actor.expert_parallel"] = [1]

    plans = []
    for layout in varied(replace(job, config=unplanned(job.config, fixed)), parallel):
        if not _is_allowed(_check_trainer, layout):
            continue
        savings: dict[str, list[Any]] = {key: [False, True] for key in _SAVING_KEYS}
        candidates = []
        for trainer in varied(layout, savings | {_BUDGET_KEY: _token_budgets(layout)}):
            engines = varied(trainer, {_ENGINE_KEY: engine_sizes} if job.has_engine else {})
            candidates += _by_speed(_plans_with(trainer, engines, gpu_bytes, ranks_per_node))[:1]
        # transformers' layers have one layout, and a dry run may find its fastest plan too large.
        plans += _by_speed(candidates)[:1] if job.actor.implementation == "megatron" else candidates
    return _by_speed(plans)


def _by_speed(plans: list[Plan]) -> list[Plan]:
    return sorted(plans, key=lambda plan: plan.step_seconds)


def _plans_with(
    trainer: JobShape, jobs: Iterator[JobShape], gpu_bytes: float, ranks_per_node: int
) -> list[Plan]:
    """Return a plan for each job that fits, of several that differ only in their engine."""
    stages = trainer_memory.estimated(trainer)
    if max(stage.peak for stage in stages) > gpu_bytes:
        return []
    budgets = [budget_of(job, stages, gpu_bytes) for job in jobs]
    training = step_time.training_seconds(trainer, ranks_per_node)
    return [
        Plan(budget, training + step_time.rollout_seconds(budget, ranks_per_node))
        for budget in budgets
        if budget.fits
    ]


def _token_budgets(job: JobShape) -> list[int]:
    """Return some micro-batch sizes to try for each CP rank, each enough for any one sequence."""
    least = job.longest / job.config.actor.context_parallel
    least = math.ceil(least / _BUDGET_UNIT) * _BUDGET_UNIT
    return sorted({max(tokens, least) for tokens in _TOKEN_BUDGETS})


def _check_trainer(job: JobShape) -> None:
    check_layout(job.config.actor, job.config.rollout, job.ranks)
    for spec in (*job.trained, *job.frozen):
        fit.check_layout(spec, job.config.actor)


def _check_engine(job: JobShape, size: int) -> None:
    job.actor.check_tensor_parallel(_ENGINE_KEY, size)


def _is_allowed(check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except UserError:
        return False
    return True


def _value(job: JobShape, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(job.config, section), name)


def _with_keys(job: JobShape, keys: dict[str, Any]) -> JobShape:
    return replace(job, config=_config_with(job.config, keys))


def _config_with(config: Config, keys: dict[str, Any]) -> Config:
    for key, value in keys.items():
        section, name = key.split(".")
        config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
    return config


def unplanned(config: Config, fixed: Collection[str]) -> Config:
    """Return a config with the least parallelism that the keys in `fixed` allow."""
    sizes = dict.fromkeys((*_PARALLEL_KEYS, _ENGINE_KEY), 1)
    if "actor.virtual_pipeline" in fixed and config.actor.virtual_pipeline > 1:
        sizes["actor.pipeline_parallel"] = 2
    return _config_with(config, {key: size for key, size in sizes.items() if key not in fixed})
