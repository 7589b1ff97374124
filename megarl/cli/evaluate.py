"""`megarl eval` measures the mean score and pass@k of one or two models, with no trainer."""

import contextlib
import copy
import json
import socket
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megarl import engines
from megarl.build import load_job, validation_sampling
from megarl.checkpoint.format import read_whole
from megarl.cli import export, generate
from megarl.cli.eval_inputs import Candidate, Evaluation
from megarl.config import DEFAULT_TASK
from megarl.config.schema.model import LoraConfig
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.models.files import find_model
from megarl.observability.estimates import Record, SetResult, difference
from megarl.tasks.task import Task
from megarl.types import EpisodeSummary
from megarl.utils.errors import printable

SetName = tuple[str, str]  # a task, and a value of data_source


def run(evaluation: Evaluation, world: World) -> Record:
    """Sample each candidate in turn, and return the results in the form of `--json`."""
    evaluation = world.all_gather(evaluation)[0]  # a running job may have saved meanwhile
    implementation = evaluation.config.model.implementation
    with failing_together(world):
        for candidate in evaluation.candidates[1:]:  # so that its turn does not come too late
            if candidate.model:
                find_model(candidate.model, with_weights=False, implementation=implementation)
    measured = [_measure(evaluation, candidate, world) for candidate in evaluation.candidates]

    results = []
    for candidate, sets in zip(evaluation.candidates, measured, strict=True):
        model = {"model": candidate.name, "step": candidate.step}
        results += [model | _named(name) | result.record() for name, result in sets.items()]
    differences = []
    if len(measured) == 2:
        first, second = measured
        shared = (name for name in first if name in second)
        differences = [_named(name) | difference(first[name], second[name]) for name in shared]
    rollout = evaluation.config.rollout
    sampling = {name: getattr(rollout, f"val_{name}") for name in ("n", "temperature")}
    sampling |= {"top_k": max(rollout.val_top_k, 0), "top_p": rollout.val_top_p}
    return {"sampling": sampling, "results": results, "differences": differences}


def _named(name: SetName) -> Record:
    return {"task": name[0], "source": name[1]}


def _measure(
    evaluation: Evaluation, candidate: Candidate, world: World
) -> dict[SetName, SetResult]:
    world.say(f"evaluating {candidate.name}")
    results: dict[SetName, SetResult] = {}
    with contextlib.ExitStack() as stack:
        config = copy.deepcopy(evaluation.config)
        config.model.path = candidate.model
        config.model.overrides = candidate.overrides
        config.model.lora = LoraConfig(adapter=candidate.adapter)
        if candidate.checkpoint:
            config.model.path = stack.enter_context(_exported(candidate, world))
        job = stack.enter_context(load_job(config, world, rows="each once"))
        job.tasks = [
            replace(task, sampling=validation_sampling(task, config.rollout), grade=None)
            for task in job.tasks
        ]
        for remark in job.remarks:
            world.say(remark)
        engine = generate.start_engine(job)
        worker = engines.make_worker(job, engine)
        for task in job.tasks:
            results |= _by_source(task, generate.answer_all(job, worker, task), evaluation.ks)
        if candidate is not evaluation.candidates[-1]:  # vLLM allows one engine in a process
            engine.close()
    return results


@contextlib.contextmanager
def _exported(candidate: Candidate, world: World) -> Iterator[str]:
    """This context manager exports a checkpoint to a temporary folder on each node."""
    assert candidate.checkpoint is not None
    host = socket.gethostname()
    writer = world.all_gather(host).index(host)
    with contextlib.ExitStack() as stack:
        folder = ""
        with failing_together(world):
            if world.rank == writer:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="megarl-eval-"))
                manifest = read_whole(candidate.checkpoint)
                if candidate.base:
                    manifest.config["model.path"] = candidate.base
                export.write_checkpoint(candidate.checkpoint, manifest, Path(folder, "model"))
        yield str(Path(world.all_gather(folder)[writer], "model"))


def _by_source(
    task: Task, episodes: list[EpisodeSummary], ks: list[int]
) -> dict[SetName, SetResult]:
    numbers = {}
    sources = {}
    for position, row in enumerate(task.prompts.rows):
        numbers[position] = row.number
        sources[position] = row.data_source
    sets = defaultdict(list)
    for episode in episodes:
        sets[task.name, sources[episode.group]].append(episode)
    return {name: SetResult.of(own, numbers, ks) for name, own in sets.items()}


def as_json(report: Record) -> str:
    return json.dumps(report, indent=1)


def as_text(report: Record) -> str:
    """Lay out the results as a table for each validation set."""
    sampling = report["sampling"]
    how = f"temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedy"
    if sampling["temperature"] and sampling["top_k"]:
        how += f", top-k {sampling['top_k']}"
    if sampling["temperature"] and sampling["top_p"] < 1:
        how += f", top-p {sampling['top_p']:g}"
    lines = [f"samples of each prompt: {sampling['n']}, {how}. In brackets: the standard error"]
    sets = defaultdict(list)
    for record in (*report["results"], *report["differences"]):
        sets[record["task"], record["source"]].append(record)
    for (task, source), records in sets.items():
        title = source if task in (DEFAULT_TASK, source) else f"{task}: {source}"
        counts = ("prompts", "failures", "unscored", "truncated")
        table = [[title, *records[0]["metrics"], *counts]]
        for record in records:
            is_difference = "model" not in record
            cells = [_cell(each, is_difference) for each in record["metrics"].values()]
            table.append([_label(record), *cells, *(str(record.get(n, "")) for n in counts)])
        lines += ["", *_aligned(table)]
    return printable("\n".join(lines))


def _label(record: Record) -> str:
    if "model" not in record:
        return "second - first"
    step = "" if record["step"] is None else f" at step {record['step']}"
    return f"{record['model']}{step}"


def _cell(estimate: Record, is_signed: bool) -> str:
    if estimate["value"] is None:
        return "no score"
    value = format(estimate["value"], "+.4f" if is_signed else ".4f")
    return value if estimate["stderr"] is None else f"{value} ({estimate['stderr']:.4f})"


def _aligned(table: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for label, *cells in table:
        padded = map(str.rjust, cells, widths[1:])
        yield "  ".join([label.ljust(widths[0]), *padded]).rstrip()
