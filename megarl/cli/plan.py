"""`megarl plan`: lists the parallel layouts that fit some GPUs, from a model's config alone."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megarl.algorithms import find_algorithm
from megarl.build import with_adapters
from megarl.config import Config, task_configs
from megarl.config.checks import check_keys, check_layout, ineffective_keys
from megarl.config.lengths import length_limits
from megarl.config.loading import print_note
from megarl.distributed import device
from megarl.dry_run.processes import confirmed
from megarl.judge.model import USUAL_NODE, find_judges
from megarl.models import adapter_start, fit, vision
from megarl.models.files import find_model
from megarl.models.overrides import overridden
from megarl.models.spec import ModelSpec
from megarl.planning import layouts
from megarl.planning.layouts import Plan
from megarl.planning.shape import JobShape, models_of
from megarl.rollout.memory import parameter_count
from megarl.utils.errors import UserError

_ASSUMED_PROMPT = 1024  # tokens, without `data.max_prompt_length`
_ASSUMED_CONVERSATION = 4096  # tokens, in SFT or DPO without `rollout.max_total_length`
_CONFIRMED = 3
_MOST_DRY_RUNS = 9
_SHOWN = 10
_COLUMNS = ("TP", "PP", "VPP", "CP", "EP", "tokens", "recompute", "offload", "engine TP")


class Cluster(NamedTuple):
    """Describes the GPUs that a job is planned for."""

    ranks: int
    gpu_gib: int
    ranks_per_node: int


def run(config: Config, named: Collection[str], cluster: Cluster, as_json: bool) -> None:
    """Print the layouts that fit, the fastest first.

    Args:
        named: the keys on the command line. Every layout keeps their values.
    """
    fixed = [key for key in layouts.KEYS if key in named]
    check_keys(layouts.unplanned(config, fixed))
    for note in ineffective_keys(config):
        print_note(note)
    shape = shaped(config, cluster.ranks, cluster.ranks_per_node)
    with device.planning_for_gpu(True), shape as job:
        _check_fixed_keys(replace(job, config=layouts.unplanned(config, fixed)))
        gpu_bytes = cluster.gpu_gib * device.GIB
        plans = layouts.fitting_plans(job, fixed, gpu_bytes, cluster.ranks_per_node)
        source = "dry run"
        try:
            best, others = _confirm_best(plans)
        except Exception as error:  # a layer may need values, which meta tensors lack
            if all(spec.implementation == "megatron" for spec in (*job.trained, *job.frozen)):
                raise
            print_note(f"memory is by formulas alone, since the dry run failed: {error!r}")
            source = "formulas"
            best = plans[:_CONFIRMED]
            others = plans[_CONFIRMED:]
        if not best:
            raise UserError(_why_nothing_fits(job, fixed, cluster))
        if as_json:
            print(json.dumps([_figures(plan, cluster) for plan in best + others], indent=2))
        else:
            print(_report(job, best, others, cluster, source))


@contextlib.contextmanager
def shaped(config: Config, ranks: int, ranks_per_node: int = USUAL_NODE) -> Iterator[JobShape]:
    """This context manager describes a job by its config, and reads neither rows nor weights."""
    algorithm = find_algorithm(config.algorithm.name)
    needs = algorithm.needs(config)
    tasks = list(task_configs(config).values())
    with tempfile.TemporaryDirectory(prefix="megarl-model-") as folder:
        find = partial(find_model, with_weights=False, implementation=config.model.implementation)
        spec = find(config.model.path)
        if config.model.overrides:
            spec = overridden(spec, config.model.overrides, Path(folder))
        spec = vision.settled(spec, config.model, lambda: False, may_get_images=False)
        config.model.lora = adapter_start.settled(config.model.lora)
        paths = [task.algorithm.teacher for task in tasks if needs.teacher]
        teachers = [find(path) for path in paths if path]
        trained, frozen = models_of(with_adapters(spec, config), spec, needs, teachers)
        lengths = [_lengths(task, spec, needs.engine) for task in tasks]
        prompt, longest = max(lengths, key=lambda each: each[1])
        scored = [n for n, t in task_configs(config).items() if algorithm.reads(t, "reward.judge")]
        judges = tuple(dict.fromkeys(find_judges(config, scored, ranks_per_node).values()))
        yield JobShape(config, ranks, trained, frozen, needs.engine, prompt, longest, judges)


def _lengths(task: Config, spec: ModelSpec, has_engine: bool) -> tuple[int, int]:
    """Return the tokens of a task's longest prompt and of its longest sequence, by its keys."""
    rollout = task.rollout
    limits = length_limits(rollout, task.data.max_prompt_length, spec.context, spec.default_context)
    if not has_engine:
        return 1, rollout.max_total_length or min(_ASSUMED_CONVERSATION, limits.total)
    prompt = task.data.max_prompt_length or min(_ASSUMED_PROMPT, limits.prompt)
    longest = prompt + limits.response
    if rollout.has_environment:
        longest += (rollout.max_turns - 1) * rollout.max_observation_length
    return prompt, min(longest, limits.total)


def _check_fixed_keys(job: JobShape) -> None:
    """Refuse keys that no layout could make fit, with the message that training would give."""
    actor = job.config.actor
    rollout = job.config.rollout
    check_layout(actor, rollout, job.ranks)
    fit.check_layout(job.actor, actor)
    fit.check_expert_keys(job.actor, actor)
    job.actor.check_tensor_parallel("rollout.tensor_parallel", rollout.tensor_parallel)


def _confirm_best(plans: list[Plan]) -> tuple[list[Plan], list[Plan]]:
    """Dry-run the fastest plans until a few have fitted. Return those, and the untried ones."""
    best: list[Plan] = []
    tried = 0
    while len(best) < _CONFIRMED and tried < min(len(plans), _MOST_DRY_RUNS):
        batch = plans[tried : tried + _CONFIRMED - len(best)]
        tried += len(batch)
        budgets = confirmed([plan.budget for plan in batch])
        for plan, budget in zip(batch, budgets, strict=True):
            if budget.fits:
                best.append(plan._replace(budget=budget))
    return best, plans[tried:]


def _why_nothing_fits(job: JobShape, fixed: Collection[str], cluster: Cluster) -> str:
    ways = ["more --ranks", "shorter sequences (rollout.max_response_length)"]
    if not job.actor.lora_rank:
        ways.append("model.lora.rank")
    if job.config.rollout.partial.keep_kv:
        ways.append("rollout.partial.keep_kv=false")
    if job.judges:
        ways.append("a smaller reward.judge or reward.judge_kv_cache_gb")
    if fixed:
        ways.append(f"leaving {', '.join(sorted(fixed))} to the plan")
    return (
        f"no layout fits {_billions(job)} and sequences of {job.longest} tokens on {cluster.ranks} "
        f"GPUs of {cluster.gpu_gib} GiB. Try {', or '.join(ways)}."
    )


def _billions(job: JobShape) -> str:
    return f"{parameter_count(job.actor) / 1e9:.1f}B parameters"


def _figures(plan: Plan, cluster: Cluster) -> dict[str, Any]:
    budget = plan.budget
    return {
        "keys": plan.keys,
        "trainer_gib": round(budget.trainer_peak / device.GIB, 2),
        "host_gib": round(budget.pinned * cluster.ranks_per_node / device.GIB, 2),
        "kv_cache_gib": round(budget.cache / device.GIB, 2),
        "step_s": round(plan.step_seconds, 2),
    }


def _on_judges(plan: Plan) -> list[str]:
    taken = sum(plan.budget.judges) / device.GIB
    line = f"In the first layout's rollouts, reward.judge takes {taken:.1f} GiB of a GPU."
    return [line] if taken else []


def _report(
    job: JobShape, best: list[Plan], others: list[Plan], cluster: Cluster, source: str = "dry run"
) -> str:
    plans = best + others
    names = _COLUMNS[: len(best[0].keys)]
    rows = [[*names, "trainer", "host", "KV cache", "modelled step", "memory by"]]
    for number, plan in enumerate(plans[:_SHOWN]):
        figures = _figures(plan, cluster)
        keys = [json.dumps(value) for value in figures["keys"].values()]
        sizes = [f"{figures[name]:.1f}" for name in ("trainer_gib", "host_gib", "kv_cache_gib")]
        memory_by = source if number < len(best) else "formulas"
        rows.append([*keys, *sizes, f"{plan.step_seconds:.1f} s", memory_by])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if len(plans) > _SHOWN:
        table.append(f"{len(plans) - _SHOWN} slower layouts fit too. --json lists them all.")

    prompts = f", with prompts of {job.prompt_tokens}" if job.has_engine else ""
    choices = [
        f"{number}. " + " ".join(f"{key}={json.dumps(value)}" for key, value in plan.keys.items())
        for number, plan in enumerate(best, start=1)
    ]
    return "\n".join(
        [
            f"{job.config.model.path}: {_billions(job)} on {cluster.ranks} GPUs of "
            f"{cluster.gpu_gib} GiB, {cluster.ranks_per_node} to a node",
            f"Sequences have up to {job.longest} tokens{prompts}.",
            *_on_judges(best[0]),
            "",
            *table,
            "",
            "Memory is in GiB: the trainer's peak and the KV cache on a GPU, and what a node pins.",
            "Times are modelled for H100s, and not measured. Use them only to compare layouts.",
            "",
            "The keys of the fastest:",
            *choices,
        ]
    )
