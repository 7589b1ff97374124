"""Chooses the metrics that the HTML report shows, and fills the template page.html with them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

import jinja2

from megarl.observability.report import advice, charts
from megarl.observability.report.runs import Run
from megarl.types import DEFAULT_TASK
from megarl.utils.errors import printable

_MISMATCH = "training/rollout_probs_diff_max"
_FRESH_MISMATCH = "training/fresh_probs_diff_max"
# Each metric whose name fits one of these patterns gets a chart, in this order.
_TITLES = {
    "critic/score/mean": "Reward",
    "actor/sft_loss": "SFT loss",
    "actor/dpo_loss": "DPO loss",
    "actor/dpo_accuracy": "Share of pairs ranked rightly",
    "distill/reverse_kl": "Reverse KL to the teacher",
    "reward/unscored": "Samples without a score",
    "reward/failures": "Failures of the reward",
    "tools/failures": "Failures of tools, environment or agent",
    "reward/*": "Part of the reward",
    "filter/score_before_filter": "Reward before the filter",
    "val-core/*": "Validation",
    "val-aux/*/unscored": "Validation samples without a score",
    "val-aux/*/failures": "Failures in validation",
    "response_length/mean": "Length of answers",
    "response_length/clip_ratio": "Share cut at the limit",
    "finish/stop": "Share that ended by itself",
    "finish/turns": "Share ended by the limit on turns",
    "finish/observation": "Share ended by too long a reply",
    "finish/failure": "Share ended by a failure",
    "finish/*": "Share ended in another way",
    _MISMATCH: "Mismatch of engine and trainer",
    _FRESH_MISMATCH: "Mismatch on fresh tokens",
    "partial/stale_token_ratio": "Share of stale tokens",
    "actor/entropy": "Entropy",
    "actor/grad_norm": "Gradient norm",
    "critic/vf_explained_var": "Critic's explained variance",
    "moe/expert_load_max": "Load of the fullest expert",
    "timing_s/step": "Seconds a step",
}
_TASK_TITLES = {
    "score": "Reward",
    "response_length": "Length of answers",
    "num_turns": "Turns",
    "truncated": "Share cut at the limit",
    "failures": "Failures",
    "groups": "Groups in the batch",
}
_NEVER_SHOWN = ("*/pass@*", "finish/length")  # the second equals response_length/clip_ratio
_SHOWN_UNLESS_ZERO = (
    *("reward/unscored", "reward/failures", "tools/failures", "finish/*"),
    *("val-aux/*/unscored", "val-aux/*/failures"),
)
# The timers `timing_s/NAME` that make up the bar of a step's time.
_PHASES = (
    *("gen", "update_actor", "update_weights", "old_log_prob", "ref", "teacher", "values"),
    *("update_critic", "testing", "save_checkpoint"),
)
_LATE_STEPS = 5


@dataclass
class Chart:
    """A chart shows one metric of all runs against the step."""

    title: str
    metric: str
    svg: str


def render(runs: Sequence[Run]) -> str:
    """Return the report's HTML. All text of users and models in it is escaped."""
    jinja = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string(resources.files(__package__).joinpath("page.html").read_text())
    seconds = [_seconds_a_step(run) for run in runs]
    page = template.render(
        runs=runs,
        colours=charts.COLOURS,
        rewards=[_late_reward(run) for run in runs],
        unscored=[_total(run, "reward/unscored") for run in runs],
        charts=_run_charts(runs),
        task_charts=_task_charts(runs),
        suggestions=[advice.suggestions(run) for run in runs],
        examples=[_example_groups(run) for run in runs],
        seconds=seconds,
        phases=[phase for phase in _PHASES if any(each[phase] for each in seconds)],
        longest=max(sum(each.values()) for each in seconds) or 1,
    )
    return printable(page)


def _chart(runs: Sequence[Run], title: str, metric: str) -> Chart:
    curves: dict[int, charts.Points] = {
        number: run.curves[metric] for number, run in enumerate(runs) if metric in run.curves
    }
    return Chart(title, metric, charts.svg(curves, metric in (_MISMATCH, _FRESH_MISMATCH)))


def _run_charts(runs: Sequence[Run]) -> list[Chart]:
    metrics = sorted({name for run in runs for name in run.curves if _is_shown(run, name)})
    titles: dict[str, str] = {}
    for pattern, title in _TITLES.items():
        for metric in metrics:
            if fnmatchcase(metric, pattern):
                titles.setdefault(metric, title)
    return [_chart(runs, title, metric) for metric, title in titles.items()]


def _is_shown(run: Run, metric: str) -> bool:
    if any(fnmatchcase(metric, pattern) for pattern in _NEVER_SHOWN):
        return False
    if any(fnmatchcase(metric, pattern) for pattern in _SHOWN_UNLESS_ZERO):
        return bool(_total(run, metric))
    return True


def _task_charts(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """Return the charts of each task, by the task's name. A run without `tasks` has none."""
    metrics = [name for run in runs for name in run.curves if name.startswith("task/")]
    tasks = dict.fromkeys(name.removeprefix("task/").rpartition("/")[0] for name in metrics)
    return {
        task: [
            _chart(runs, title, f"task/{task}/{name}")
            for name, title in _TASK_TITLES.items()
            if f"task/{task}/{name}" in metrics
        ]
        for task in tasks
    }


def _example_groups(run: Run) -> dict[tuple[int, str], list[dict[str, Any]]]:
    """Return a run's example answers by step and task. The task is empty in a run without any."""
    groups: dict[tuple[int, str], list[dict[str, Any]]] = {}
    for example in run.examples:
        task = str(example.get("task", DEFAULT_TASK))
        groups.setdefault((example["step"], "" if task == DEFAULT_TASK else task), []).append(
            example
        )
    return groups


def _total(run: Run, metric: str) -> float | None:
    """Return a metric's sum over all steps, or None if the run never logged it."""
    return sum(value for _, value in run.curves[metric]) if metric in run.curves else None


def _seconds_a_step(run: Run) -> dict[str, float]:
    """Return each phase's mean seconds over all steps, also over those in which it did not run."""
    steps = len(run.curves.get("timing_s/step", ())) or 1
    return {phase: (_total(run, f"timing_s/{phase}") or 0) / steps for phase in _PHASES}


def _late_reward(run: Run) -> float | None:
    """Return the mean reward of a run's last five steps, before any filter dropped groups."""
    curve = run.curves.get("filter/score_before_filter") or run.curves.get("critic/score/mean", [])
    first_step = (run.last("step") or 0) - _LATE_STEPS + 1
    late = [value for step, value in curve if step >= first_step]
    return statistics.fmean(late) if late else None
