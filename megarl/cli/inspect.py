"""`megarl inspect` lists a run's unusual steps or its episodes. It loads no model, nor torch."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from megarl.cli.tables import as_json, as_table, one_line
from megarl.config.loading import print_note
from megarl.observability.report.runs import read_records
from megarl.record import causes, episodes, files
from megarl.record.episodes import Row
from megarl.record.findings import Finding, read_findings
from megarl.record.tokens import read_traces, token_texts
from megarl.record.unusual import most_unusual
from megarl.replay.route import as_ranges, replayable_steps
from megarl.utils.errors import UserError, printable

_SHOWN_AS_TEXT = 20
_COLUMNS = ("task", "row", "group", "sample", "score", "advantage", "length", "finish", "note")
_LONGEST_NOTE = 80


@dataclass(frozen=True)
class Query:
    """Says which episodes are wanted, and how they are shown.

    Attributes:
        equal: the wanted value of some columns, such as "step" and "task".
        sort: the column whose largest values come first, or with `reverse` last.
        with_text: add each episode's prompt and response.
    """

    equal: dict[str, Any]
    failed: bool
    sort: str | None
    reverse: bool
    with_text: bool

    @property
    def wants_episodes(self) -> bool:
        return bool(self.equal or self.failed or self.sort or self.reverse or self.with_text)


def run(folder: Path, query: Query, limit: int | None, in_json: bool) -> None:
    """Print a run's unusual steps, or the episodes that a query asks for."""
    if not (folder / "metrics.jsonl").is_file() and not (folder / files.RECORD).is_dir():
        raise UserError(f"{folder} has no metrics.jsonl. Give a run's trainer.output_dir.")
    if not in_json:
        limit = limit or _SHOWN_AS_TEXT
    if query.wants_episodes:
        lines = _episodes(folder, query, limit, in_json)
    else:
        lines = _unusual_steps(folder, limit, in_json)
    for line in lines:
        print(line)


def _unusual_steps(folder: Path, limit: int | None, in_json: bool) -> Iterator[str]:
    metrics = read_records(folder / "metrics.jsonl")
    findings, marked = read_findings(folder, metrics, limit)
    replayable = replayable_steps(folder)
    if in_json:
        for finding in findings:
            yield as_json(_as_record(finding) | {"replayable": finding.mark.step in replayable})
        return

    if not findings:
        yield "no step is unusual"
    for finding in findings:
        yield one_line(f"step {finding.mark.step}  {finding.mark}")
        if finding.cause:
            yield f"    {one_line(finding.cause.text)}"
    shown = len({finding.mark.step for finding in findings})
    if marked > shown:
        yield f"and {marked - shown} less unusual steps. Raise --limit to see them."
    yield f"\nsteps that can be replayed: {as_ranges(replayable) or 'none'}"
    for step in most_unusual((finding.mark for finding in findings), 1):
        arguments = f"{one_line(shlex.quote(str(folder)))} --step {step}"
        yield f"the most unusual step's episodes: megarl inspect {arguments}"
        if step in replayable:
            yield f"each group's part of its gradient: megarl replay {arguments}"


def _as_record(finding: Finding) -> dict[str, Any]:
    cause = finding.cause
    episode = cause.episode if cause and cause.episode else {}
    named = {name: episode.get(name) for name in ("task", "row", "group", "sample", "score")}
    return vars(finding.mark) | named | {"cause": cause.text if cause else None}


def _episodes(folder: Path, query: Query, limit: int | None, in_json: bool) -> Iterator[str]:
    step = query.equal.get("step")
    table, count = _matching(folder, query, limit)
    rows = episodes.as_rows(table)
    if step is not None and episodes.lacks_parts(folder, step):
        print_note(f"step {step} was cut short, so some of its episodes may be missing")
    if query.with_text:
        _add_texts(folder, rows)
    if in_json:
        yield from map(as_json, rows)
        return

    for row in rows:
        row["note"] = _note(row)
    columns = _COLUMNS if step is not None else ("step", *_COLUMNS)
    if not rows:
        yield "no episode matches"
    elif query.with_text:
        yield "\n\n".join(_in_full(row, columns) for row in rows)
    else:
        yield as_table(rows, columns)
    if count > len(rows):
        yield f"and {count - len(rows)} more. Raise --limit to see them."


def _matching(folder: Path, query: Query, limit: int | None) -> tuple[pa.Table, int]:
    """Return the first `limit` episodes that a query asks for, and how many there are in all."""
    import pyarrow.compute as pc

    step = query.equal.get("step")
    order = [(name, "ascending") for name in ("step", "group", "sample")]
    column = query.sort or ("advantage" if step is not None else None)
    if column:
        order.insert(0, (column, "ascending" if query.reverse else "descending"))
    elif query.reverse:
        order[0] = ("step", "descending")

    parts = []
    count = 0
    tasks: set[str] = set()
    for table in episodes.read_episodes(folder, None if step is None else [step]):
        tasks.update(pc.unique(table["task"]).to_pylist())
        for name, value in query.equal.items():
            table = table.filter(pc.equal(table[name], value))
        if query.failed:
            table = table.filter(pc.is_valid(table["failure"]))
        count += len(table)
        if limit and len(table) > limit:  # a slice would keep the whole table in memory
            table = table.take(pc.sort_indices(table, order)[:limit])
        parts.append(table)

    if not tasks:
        spans = (file.steps for file in episodes.episode_files(folder))
        recorded = as_ranges(sorted({number for span in spans for number in span}))
        if not recorded:
            raise UserError(f"{folder} has no record of its episodes; see trainer.record.max_gb")
        raise UserError(f"--step: {folder} has no episodes of step {step}, only of {recorded}")
    if query.equal.get("task", min(tasks)) not in tasks:
        raise UserError(f"--task: these episodes are of {', '.join(sorted(tasks))}")
    return pa.concat_tables(parts).sort_by(order).slice(0, limit), count


def _add_texts(folder: Path, rows: list[Row]) -> None:
    """Give each row its `sequences`, each a prompt and a response. None if the tokens are gone."""
    for step in sorted({row["step"] for row in rows}):
        own = [row for row in rows if row["step"] == step]
        traces = read_traces(folder, step, {(row["group"], row["sample"]) for row in own}) or {}
        for row in own:
            sequences = []
            for trace in traces.get((row["group"], row["sample"]), ()):
                texts = token_texts(folder, trace.sequence.tokens)
                start = [*trace.sequence.loss_mask, True].index(True)
                prompt = "".join(texts[:start])
                sequences.append({"prompt": prompt, "response": "".join(texts[start:])})
            row["sequences"] = sequences or None


def _note(row: Row) -> str:
    notes = [] if row["in_batch"] else ["not in the batch"]
    if row["failure"] is not None:
        notes.append(causes.reason_of(row))
    elif row["no_score"]:
        notes.append(row["no_score"])
    notes += [f"{name}={value:.3g}" for name, value in row["parts"].items()]
    notes += [f"{name}: {text}" for name, text in row["texts"].items()]
    note = "; ".join(notes)
    return note if len(note) <= _LONGEST_NOTE else note[: _LONGEST_NOTE - 3] + "..."


def _in_full(row: Row, columns: tuple[str, ...]) -> str:
    texts = [*row["texts"].items()]
    if row["failure"] is not None:
        texts.append(("failure", row["failure"]))
    for sequence in row["sequences"] or ():
        texts += sequence.items()
    lines = [as_table([row], columns)]
    for name, text in texts:
        lines.append(f"{one_line(name)}:")
        lines += [f"  | {line}" for line in printable(text).split("\n")]
    if row["sequences"] is None:
        lines.append("the record does not have its tokens")
    return "\n".join(lines)
