"""Samples as records in files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.builder import Job
from megarl.types import EpisodeSummary, Rollout
from megarl.utils.errors import UserError

Record = dict[str, Any]


def sample_records(job: Job, experience: Rollout) -> list[tuple[EpisodeSummary, Record]]:
    """The samples that lie on this rank."""
    records = []
    for summary in experience.summaries:
        if sample := experience.held.get(summary.key):
            prompt = sample.tokens[: summary.prompt_length]
            record = {
                "group": summary.group,
                "row": job.prompts.row(summary.group).number,
                "sample": summary.index,
                "score": summary.score.value,
                "reward": summary.score.value,
                "finish": summary.finish,
                "turns": summary.turns,
                "prompt": job.text.decode(prompt, skip_special=False),
                "response": job.text.decode(sample.tokens[len(prompt) :]),
                **{name: getattr(sample, name) for name in experience.fields},
            }
            records.append((summary, record))
    return records


def json_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


class SampleFile:
    """JSONL or parquet. Until it is closed it has another name, so no one takes a part for all."""

    def __init__(self, path: Path) -> None:
        self.path, self._draft = path, path.with_name(f"{path.name}.partial")
        self._parquet: Any = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._draft.open("wb")
        except OSError as error:
            raise UserError(f"--output: cannot write there: {error}") from None

    def append(self, records: list[Record]) -> None:
        if self.path.suffix == ".jsonl":
            self._file.write(json_lines(records).encode())
        else:
            import pyarrow.parquet

            table = pyarrow.Table.from_pylist(records)
            self._parquet = self._parquet or pyarrow.parquet.ParquetWriter(self._file, table.schema)
            self._parquet.write_table(table)
        self._file.flush()

    def close(self) -> None:
        if self._parquet:
            self._parquet.close()
        self._file.close()
        self._draft.replace(self.path)
