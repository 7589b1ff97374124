"""Stores a row for each episode of a run, in `record/episodes/`, and reads those rows.

Each rank writes its own part of a step. Later rank 0 merges the parts of many steps into a block,
since a long run on many ranks would otherwise leave a million files.
"""

import itertools
import operator
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from megarl.record.files import EPISODES, read_table, write_table

STEPS_IN_A_BLOCK = 20
SCHEMA = pa.schema(
    [
        ("step", pa.int32()),
        ("task", pa.string()),
        ("row", pa.int64()),
        ("group", pa.int64()),
        ("sample", pa.int32()),
        ("score", pa.float64()),
        ("parts", pa.map_(pa.string(), pa.float64())),
        ("reward", pa.float64()),
        ("advantage", pa.float64()),
        ("length", pa.int32()),
        ("prompt_length", pa.int32()),
        ("stale_tokens", pa.int32()),
        ("turns", pa.int32()),
        ("finish", pa.string()),
        ("no_score", pa.string()),
        ("failure", pa.string()),
        ("texts", pa.map_(pa.string(), pa.string())),
        ("in_batch", pa.bool_()),
    ]
)
Row = dict[str, Any]
_NAME = re.compile(r"step_(\d+)\.rank_\d+\.parquet|steps_(\d+)-(\d+)\.parquet")


@dataclass(frozen=True)
class EpisodeFile:
    """A file of episodes is one rank's part of a step, or a block of whole steps."""

    path: Path
    steps: range
    is_block: bool


def write_part(run: Path, step: int, rank: int, rows: list[Row], parts: int | None) -> None:
    """Write one rank's episodes of a step, of which `parts` ranks write one, if that is known."""
    file = run / EPISODES / f"step_{step}.rank_{rank}.parquet"
    write_table(file, pa.Table.from_pylist(rows, SCHEMA), parts=parts)


def episode_files(run: Path) -> list[EpisodeFile]:
    """List the files that hold each recorded episode once, by their first step."""
    files = []
    last_in_block = 0
    for file in _all_files(run):
        if file.steps.start > last_in_block:  # a kill may leave a new block beside its sources
            files.append(file)
            if file.is_block:
                last_in_block = file.steps[-1]
    return files


def read_episodes(
    run: Path, steps: Collection[int] | None = None, columns: list[str] | None = None
) -> Iterator[pa.Table]:
    """Yield a run's episodes as tables of whole steps, in their order. The run may be going on.

    Args:
        steps: the only steps to read. By default all.
        columns: the only columns of SCHEMA to read, which must include "step".
    """
    wanted = None if steps is None else set(steps)
    last_read = 0
    while True:
        by_steps = defaultdict(list)
        for file in episode_files(run):
            is_wanted = wanted is None or not wanted.isdisjoint(file.steps)
            if is_wanted and file.steps[-1] > last_read:
                by_steps[file.steps].append(file.path)
        try:
            for held, paths in by_steps.items():
                table = pa.concat_tables(read_table(path, columns)[0] for path in paths)
                unread = [s for s in held if s > last_read and (wanted is None or s in wanted)]
                yield table if len(unread) == len(held) else _only(table, unread)
                last_read = held[-1]
        except FileNotFoundError:  # the job has merged these parts since they were listed
            continue
        return


def episodes_by_step(run: Path, steps: Collection[int]) -> Iterator[tuple[int, list[Row]]]:
    """Yield each of these steps that the record has, with its episodes by group and sample."""
    for table in read_episodes(run, steps):
        rows = sorted(as_rows(table), key=operator.itemgetter("step", "group", "sample"))
        for step, own in itertools.groupby(rows, operator.itemgetter("step")):
            yield step, list(own)


def as_rows(table: pa.Table) -> list[Row]:
    rows: list[Row] = table.to_pylist(maps_as_pydicts="strict")
    return rows


def lacks_parts(run: Path, step: int) -> bool:
    """Tell whether some ranks' episodes of a step are missing, as after a kill or a full disk."""
    files = [file for file in episode_files(run) if step in file.steps]
    if not files:
        return False
    facts = read_table(files[0].path, columns=[])[1]
    if files[0].is_block:
        return step in facts["incomplete"]
    return bool(facts["parts"] != len(files))


def merge_parts(run: Path, last_step: int) -> None:
    """Merge parts into blocks, as far as the steps up to `last_step` fill them."""
    current = set(episode_files(run))
    blocks = defaultdict(list)
    for file in _all_files(run):
        if file not in current:
            file.path.unlink()
        elif not file.is_block:
            blocks[(file.steps.start - 1) // STEPS_IN_A_BLOCK].append(file)
    for number, parts in blocks.items():
        if (number + 1) * STEPS_IN_A_BLOCK <= last_step:
            _merge(run, parts)


def split_off(run: Path, step: int, target: Path | None) -> None:
    """Take the episodes after a step out of a run, and give them to the run `target` if any."""
    for file in reversed(_all_files(run)):
        if file.steps[-1] <= step:
            continue
        if target:
            (target / EPISODES).mkdir(parents=True, exist_ok=True)
            shutil.copy(file.path, target / EPISODES)
        if step in file.steps:
            table, facts = read_table(file.path)
            kept = range(file.steps.start, step + 1)
            _write_block(run, kept, _only(table, kept), facts["incomplete"])
        file.path.unlink()


def _all_files(run: Path) -> list[EpisodeFile]:
    files = []
    for path in (run / EPISODES).glob("step*.parquet"):
        match = _NAME.fullmatch(path.name)
        if match:
            first = int(match[1] or match[2])
            last = int(match[1] or match[3])
            files.append(EpisodeFile(path, range(first, last + 1), is_block=not match[1]))
    return sorted(files, key=lambda file: (file.steps.start, not file.is_block, file.path))


def _merge(run: Path, parts: list[EpisodeFile]) -> None:
    tables = []
    missing: dict[int, int] = {}  # by step
    for part in parts:
        table, facts = read_table(part.path)
        tables.append(table)
        missing[part.steps.start] = missing.get(part.steps.start, facts["parts"] or 0) - 1
    steps = range(parts[0].steps.start, parts[-1].steps.stop)
    incomplete = [step for step, count in missing.items() if count]
    _write_block(run, steps, pa.concat_tables(tables).combine_chunks(), incomplete)
    for part in parts:
        part.path.unlink()


def _write_block(run: Path, steps: range, table: pa.Table, incomplete: list[int]) -> None:
    file = run / EPISODES / f"steps_{steps.start}-{steps[-1]}.parquet"
    write_table(file, table, incomplete=incomplete)


def _only(table: pa.Table, steps: Iterable[int]) -> pa.Table:
    import pyarrow.compute as pc

    return table.filter(pc.is_in(table["step"], pa.array(steps, pa.int32())))
