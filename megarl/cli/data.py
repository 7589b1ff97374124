"""`megarl data` prints each task's data rows as a training run would read them."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterable

from megarl.config import Config
from megarl.data import selection
from megarl.data.store import Row, Rows
from megarl.data.stream import Prompts
from megarl.utils.errors import printable

_FIELDS = ("messages", "ground_truth", "data_source", "extra_info")
_OPTIONAL_FIELDS = ("rejected", "tools", "template_kwargs")
_MOST_LISTED = 10


def run(config: Config) -> None:
    """Print a JSON line for each training row, and a summary of each list of files on stderr."""
    if config.model.path:
        _run_with_model(config)
        return
    from megarl.algorithms import find_algorithm
    from megarl.inputs import read_inputs

    needs = find_algorithm(config.algorithm.name).needs(config)
    with contextlib.ExitStack() as stack:
        for task in read_inputs(config, needs, None, stack):
            for split in filter(None, [task.training, task.validation]):
                _show_rows(split.key, split.rows, task.name if config.tasks else None)


def _run_with_model(config: Config) -> None:
    from megarl.build import load_job
    from megarl.distributed.world import World

    world = World(config.trainer.timeout_s)
    world.connect(computes=False)
    with load_job(config, world, needs_weights=False) as job:
        shown = set()
        for task in (*job.tasks, *job.validation_tasks):
            prompts = task.prompts
            name = task.name if config.tasks else None
            _show(prompts.key, prompts.rows, name, _on_tokens(prompts) + prompts.remarks)
            shown.update(prompts.remarks)
        for remark in job.remarks:
            if remark not in shown:
                print(printable(remark), file=sys.stderr)


def _show_rows(key: str, rows: Rows, task: str | None) -> None:
    """Print the rows of one list of data files and a summary, without counting their tokens."""
    numbers = selection.without_skipped(rows, selection.usable_numbers(rows))
    usable = (rows[number] for number in numbers)
    advice = "set model.path to count tokens, and to apply the limit on them"
    _show(key, usable, task, [*selection.remarks_on(key, rows), advice])


def _on_tokens(prompts: Prompts) -> list[str]:
    lengths = prompts.lengths
    dropped = len(selection.usable_numbers(prompts.all_rows)) - len(prompts)
    return [
        f"tokens: {lengths.min()} to {lengths.max()}, mean {lengths.mean():.0f}; "
        f"dropped {dropped} prompts over {prompts.limit}",
        f"the model reads the first as: {prompts.as_the_model_reads()!r:.2000}",
    ]


def _show(key: str, rows: Iterable[Row], task: str | None, remarks: list[str]) -> None:
    sources = Counter[str]()
    label_types = Counter[str]()
    distinct = set()
    for row in rows:
        sources[row.data_source] += 1
        label_types[type(row.ground_truth).__name__] += 1
        distinct.add(row.prompt_hash)
        if key.endswith("train_files"):
            print(_as_json(row, task))
    summary = [
        f"{key}: {sources.total()} rows, {len(distinct)} distinct prompts",
        f"data_source: {_tallied(sources)}",
        f"type of label: {_tallied(label_types)}",
        *(remark.replace(f"{key}: ", "", 1) for remark in remarks),
    ]
    print(printable("\n  ".join(summary)), file=sys.stderr)


def _as_json(row: Row, task: str | None) -> str:
    fields = {name: getattr(row, name) for name in _FIELDS}
    fields |= {name: getattr(row, name) for name in _OPTIONAL_FIELDS if getattr(row, name)}
    fields["messages"] = [{"role": m["role"]} | m for m in row.messages]  # each with its role first
    if task:
        fields["task"] = task
    return json.dumps(fields, default=str)


def _tallied(counts: Counter[str]) -> str:
    listed = ", ".join(f"{name:.80} ({count})" for name, count in counts.most_common(_MOST_LISTED))
    if len(counts) > _MOST_LISTED:
        listed += f" and {len(counts) - _MOST_LISTED} more"
    return listed
