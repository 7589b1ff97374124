"""Chooses the metrics that the report draws, and puts each mark on the curves of its signal."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megarl.observability.report import charts
from megarl.observability.report.runs import Run
from megarl.record.unusual import Mark

_MISMATCH = "training/rollout_probs_diff_max"
_FRESH_MISMATCH = "training/fresh_probs_diff_max"
_MEAN_MISMATCH = "training/fresh_probs_diff_mean"
# Each metric whose name fits one of these patterns gets a chart, in this order.
_TITLES = {
    "critic/score/mean": "Reward",
    "critic/score/max": "Highest score",
    "critic/score/min": "Lowest score",
    "actor/grad_norm": "Gradient norm",
    "critic/grad_norm": "Critic's gradient norm",
    "grad_norm": "Gradient norm",
    "*/skipped_updates": "Skipped updates",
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
    _MEAN_MISMATCH: "Mean mismatch on fresh tokens",
    "partial/stale_token_ratio": "Share of stale tokens",
    "actor/entropy": "Entropy",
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
_SHOWN_IF_MARKED = (
    *("critic/score/max", "critic/score/min", "critic/grad_norm", "*/skipped_updates"),
    _MEAN_MISMATCH,
)
# A mark stands on the curve of its own metric, and on these curves of its signal.
_CURVES_OF_SIGNAL = {
    "reward": ("critic/score/mean",),
    "mismatch": (_FRESH_MISMATCH,),
    "failures": ("reward/failures", "tools/failures"),
    "crash": ("critic/score/mean", "actor/grad_norm", "grad_norm"),
}


@dataclass
class Pin:
    """A pin is a mark of one run, at a place in per cent of its chart's width and height."""

    run: int
    mark: Mark
    left: float
    top: float


@dataclass
class Chart:
    """A chart shows one metric of all runs against the step."""

    title: str
    metric: str
    svg: str
    pins: list[Pin]


def run_charts(runs: Sequence[Run], marks: Sequence[list[Mark]]) -> list[Chart]:
    """Return the charts that belong to no task, given each run's marks."""
    marked = {mark.metric for own in marks for mark in own}
    shown = {name for run in runs for name in run.curves if name in marked or _is_shown(run, name)}
    titles: dict[str, str] = {}
    for pattern, title in _TITLES.items():
        for metric in sorted(shown):
            if fnmatchcase(metric, pattern):
                titles.setdefault(metric, title)
    return [_chart(runs, marks, title, metric) for metric, title in titles.items()]


def task_charts(runs: Sequence[Run], marks: Sequence[list[Mark]]) -> dict[str, list[Chart]]:
    """Return the charts of each task, by the task's name. A run without `tasks` has none."""
    metrics = [name for run in runs for name in run.curves if name.startswith("task/")]
    tasks = dict.fromkeys(name.removeprefix("task/").rpartition("/")[0] for name in metrics)
    return {
        task: [
            _chart(runs, marks, title, f"task/{task}/{name}")
            for name, title in _TASK_TITLES.items()
            if f"task/{task}/{name}" in metrics
        ]
        for task in tasks
    }


def _is_shown(run: Run, metric: str) -> bool:
    if any(fnmatchcase(metric, pattern) for pattern in _NEVER_SHOWN + _SHOWN_IF_MARKED):
        return False
    if any(fnmatchcase(metric, pattern) for pattern in _SHOWN_UNLESS_ZERO):
        return bool(run.total(metric))
    return True


def _chart(runs: Sequence[Run], marks: Sequence[list[Mark]], title: str, metric: str) -> Chart:
    curves: dict[int, charts.Points] = {
        number: run.curves[metric] for number, run in enumerate(runs) if metric in run.curves
    }
    own = []
    points = []
    for number, curve in curves.items():
        values = dict(curve)
        for mark in marks[number]:
            value = values.get(mark.step)
            if _belongs(mark, metric, value):
                own.append((number, mark))
                points.append((mark.step, value))
    is_logarithmic = metric in (_MISMATCH, _FRESH_MISMATCH, _MEAN_MISMATCH)
    svg, places = charts.svg(curves, is_logarithmic, points)
    pins = [Pin(*each, *place) for each, place in zip(own, places, strict=True)]
    # Where pins overlap, the last one gets the click.
    return Chart(title, metric, svg, sorted(pins, key=lambda pin: pin.mark.degree))


def _belongs(mark: Mark, metric: str, value: float | None) -> bool:
    if metric in (mark.metric, mark.metric.replace("skipped_updates", "grad_norm")):
        return True
    if mark.signal == "failures" and not value:  # they are of the other kind
        return False
    return metric in _CURVES_OF_SIGNAL.get(mark.signal, ())
