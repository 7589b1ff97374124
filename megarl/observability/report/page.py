"""Gathers what the HTML report shows of each run, and fills the template page.html with it."""

import base64
import hashlib
import shlex
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from megarl.checkpoint.origin import Origin, read_origin
from megarl.observability.report import advice, charts, curves
from megarl.observability.report.differences import differing_keys
from megarl.observability.report.examples import Example, example_groups
from megarl.observability.report.runs import Run
from megarl.observability.report.steps import ShownStep, shown_steps
from megarl.observability.report.tasks import TaskSummary, summarize_tasks
from megarl.observability.report.text import shortened
from megarl.observability.report.tokens import COLUMNS
from megarl.record.causes import reason_of
from megarl.utils.errors import UserError, printable

# The timers `timing_s/NAME` that make up the bar of a step's time.
_PHASES = (
    *("gen", "update_actor", "update_weights", "old_log_prob", "ref", "teacher", "values"),
    *("update_critic", "testing", "save_checkpoint"),
)
_LATE_STEPS = 5
# A page's runs share these, which keep it at a few MB.
_MOST_STEPS = 20
_FEWEST_STEPS = 5  # of one run
_MOST_TOKENS = 50_000
_ROOM_FOR_EXAMPLES = 1_000_000  # characters


@dataclass
class ShownRun:
    """Holds all that the page shows of one run, apart from its curves.

    Attributes:
        number: its place on the command line, which gives its colour and its part of each link.
        seconds: each phase's mean over all steps, also over those in which it did not run.
        steps_left_out: the unusual steps that are not among `steps`.
        damage: why the record could not be read, if so.
    """

    number: int
    run: Run
    origin: Origin | None
    seconds: dict[str, float]
    suggestions: list[advice.Forecast]
    examples: dict[tuple[int, str], list[Example]]
    steps: list[ShownStep] = field(default_factory=list)
    steps_left_out: int = 0
    replayable: list[int] = field(default_factory=list)
    tasks: dict[str, TaskSummary] = field(default_factory=dict)
    damage: str | None = None

    def late_reward(self, task: str | None = None) -> float | None:
        """Return the mean reward of the last five steps. The run's is from before any filter."""
        curves = self.run.curves
        curve = curves.get("filter/score_before_filter") or curves.get("critic/score/mean", [])
        if task and len(self.tasks) > 1:
            curve = curves.get(f"task/{task}/score", [])
        first_step = (self.run.last("step") or 0) - _LATE_STEPS + 1
        late = [value for step, value in curve if step >= first_step]
        return statistics.fmean(late) if late else None


def render(
    runs: Sequence[Run],
    replayable_steps: Callable[[Path], list[int]] = lambda _: [],
    reload_s: float | None = None,
) -> str:
    """Return the report's HTML. All text of users and models in it is escaped.

    Args:
        replayable_steps: lists the steps of a run's folder for which `megarl replay` works.
        reload_s: the seconds after which the open page loads itself again, if it follows a job.
    """
    shown = [_show(number, run, len(runs), replayable_steps) for number, run in enumerate(runs)]
    marks = [[each.mark for step in run.steps for each in step.findings] for run in shown]
    kinds = {kind for run in shown for step in run.steps for kind in step.counts}
    script = resources.files(__package__).joinpath("page.js").read_text("utf-8")
    template = _environment().get_template("page.html")
    return template.render(
        runs=shown,
        names={str(Path(run.name).resolve()): run.name for run in runs},
        colours=charts.COLOURS,
        charts=curves.run_charts(runs, marks),
        task_charts=curves.task_charts(runs, marks),
        differences=differing_keys(runs),
        tasks=sorted({task for task, _, _ in kinds}),
        finishes=sorted({finish for _, finish, _ in kinds}),
        columns=COLUMNS,
        phases=[phase for phase in _PHASES if any(run.seconds[phase] for run in shown)],
        longest=max(sum(run.seconds.values()) for run in shown) or 1,
        reload_s=reload_s,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _show(
    number: int, run: Run, runs: int, replayable_steps: Callable[[Path], list[int]]
) -> ShownRun:
    folder = Path(run.name)
    steps = len(run.curves.get("timing_s/step", ())) or 1
    seconds = {phase: (run.total(f"timing_s/{phase}") or 0) / steps for phase in _PHASES}
    examples = example_groups(run, _ROOM_FOR_EXAMPLES // runs)
    shown = ShownRun(number, run, read_origin(folder), seconds, advice.suggestions(run), examples)
    try:
        most_steps = max(_MOST_STEPS // runs, _FEWEST_STEPS)
        shown.steps, shown.steps_left_out = shown_steps(folder, most_steps, _MOST_TOKENS // runs)
        shown.replayable = replayable_steps(folder)
        shown.tasks = summarize_tasks(folder)
    except UserError as error:  # the curves need no record
        shown.damage = str(error)
    return shown


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "quoted": shlex.quote,
        "shortened": shortened,
        "reason": reason_of,
        "figure": lambda value: "" if value is None else f"{value:z.4g}",
        "counted": lambda count: f"{int(count):,}",
    }
    return environment


def _printable(value: Any) -> Any:
    """Hide secrets and spell out control characters in each value, before it is escaped."""
    if hasattr(value, "__html__") or isinstance(value, int | float):
        return value
    return printable(str(value))
