"""Writes episodes as records, for sample dumps, the report's examples and `megarl generate`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megarl import types
from megarl.images import thumbnail
from megarl.observability.report.runs import EXAMPLES, ROLLOUTS
from megarl.observability.run_folder import Record, RunFolder, json_lines
from megarl.renderers.chat import Renderer
from megarl.renderers.pictures import TAG
from megarl.rollout.simulation import lengths_of
from megarl.types import Episode, Group, Rollout
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.tasks.task import Task

_STEPS_WITH_EXAMPLES = 20
_EXAMPLES_A_STEP = 8
_NULLABLE_NUMBERS = ("score", "reward", "advantage")


def sample_records(rollout: Rollout, tasks: Sequence["Task"]) -> Iterator[Record]:
    """Yield a record for each sequence that this rank owns, ordered by group and sample."""
    renderers = {task.name: task.renderer for task in tasks}
    for group in sorted(rollout.groups, key=lambda group: group.id):
        for index, episode in enumerate(group.episodes):
            for number, sequence in enumerate(episode.sequences):
                record = {
                    "task": group.task,
                    "group": group.id,
                    "row": group.row,
                    "sample": index,
                    "sequence": number,
                    "score": episode.score.value if episode.score else None,
                    "reward": episode.reward,
                    "finish": episode.finish,
                    "turns": episode.turns,
                    **_texts(sequence, renderers[group.task]),
                    "tokens": sequence.tokens,
                    "versions": sequence.versions,
                }
                if rollout.has_logprobs:
                    record["logprobs"] = sequence.logprobs
                yield record


@dataclass
class SampleLog:
    """This log writes what the run's folder keeps of each step's episodes.

    Attributes:
        steps: the number of steps in the run.
        dumps_all: write every sequence of every step to `samples/`.
        replicas: the number of engine replicas.
    """

    folder: RunFolder
    tasks: Sequence["Task"]
    steps: int
    dumps_all: bool
    replicas: int

    def add(self, step: int, rollout: Rollout) -> None:
        """Log a trained batch's samples and lengths to the run's folder. Every rank calls it."""
        if self.dumps_all:
            self._dump(step, rollout)
        if not self.folder.writes:
            return
        if rollout.engine_cost:  # for the report's advice on partial rollout
            line = {"step": step, "replicas": self.replicas, "cost": rollout.engine_cost}
            line |= {"cache": rollout.engine_cache, "lengths": lengths_of(rollout.summaries)}
            self.folder.append(ROLLOUTS, [line])
        if step in (1, self.steps) or step % math.ceil(self.steps / _STEPS_WITH_EXAMPLES) == 0:
            self._add_examples(step, rollout)

    def _add_examples(self, step: int, rollout: Rollout) -> None:
        """Keep one of this rank's groups of each task, for `megarl report`."""
        records: list[Record] = []
        for task in self.tasks:
            group = next((group for group in rollout.groups if group.task == task.name), None)
            if group is not None:
                records += ({"step": step} | each for each in _examples(group, task.renderer))
        self.folder.append(EXAMPLES, records)

    def _dump(self, step: int, rollout: Rollout) -> None:
        own = list(sample_records(rollout, self.tasks))
        for record in own:
            episode = rollout.episodes[record["group"], record["sample"]]
            record["advantage"] = episode.advantage
            record["no_score"] = episode.score.why_none if episode.score else None
        records = itertools.chain.from_iterable(self.folder.world.gather(own))
        if self.folder.writes:
            folder = self.folder.path / "samples"
            folder.mkdir(exist_ok=True)
            ordered = sorted(records, key=lambda record: (record["group"], record["sample"]))
            (folder / f"step_{step}.jsonl").write_text(json_lines(ordered))


class SampleFile:
    """A sample file takes records as JSONL or parquet.

    Until it is closed it has another name, so that nobody takes a part of it for the whole.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._draft = path.with_name(f"{path.name}.partial")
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
            self._append_to_parquet(records)
        self._file.flush()

    def close(self) -> None:
        if self._parquet:
            self._parquet.close()
        self._file.close()
        self._draft.replace(self.path)

    def _append_to_parquet(self, records: list[Record]) -> None:
        import pyarrow.parquet

        if self._parquet is None:
            inferred = pyarrow.Table.from_pylist(records).schema
            # The first records may all lack a score, which would leave its column without a type.
            fields = [
                field.with_type(pyarrow.float64()) if field.name in _NULLABLE_NUMBERS else field
                for field in inferred
            ]
            self._parquet = pyarrow.parquet.ParquetWriter(self._file, pyarrow.schema(fields))
        self._parquet.write_table(pyarrow.Table.from_pylist(records, self._parquet.schema))


def _examples(group: Group, renderer: Renderer) -> Iterator[Record]:
    """Yield the first episodes of a group as the report shows them."""
    for index, episode in enumerate(group.episodes[:_EXAMPLES_A_STEP]):
        first = episode.sequences[0]
        record = {
            "task": group.task,
            **_texts(first, renderer),
            "score": episode.score.value if episode.score else None,
            "no_score": episode.score.why_none if episode.score else None,
            "finish": episode.finish,
        }
        if episode.turns > 1 or any(reward is not None for reward in episode.turn_rewards):
            record["conversations"] = _conversations(episode, renderer)
        elif index == 0:  # the group shares its prompt
            record |= _thumbnails(first, 0, first.prompt_length)
        yield record


def _texts(sequence: types.Sequence, renderer: Renderer) -> Record:
    start = sequence.prompt_length
    return {
        "prompt": _as_read(sequence, 0, start, renderer),
        "response": renderer.decode(sequence.tokens[start:]),
    }


def _as_read(sequence: types.Sequence, start: int, end: int, renderer: Renderer) -> str:
    """Decode a span of tokens, with one mark in place of each image's many tokens."""
    pieces = []
    for image in sequence.images:
        if start <= image.start < end:
            pieces.append(sequence.tokens[start : image.start])
            start = image.start + image.length
    pieces.append(sequence.tokens[start:end])
    return TAG.join(renderer.decode(piece, skip_special=False) for piece in pieces)


def _thumbnails(sequence: types.Sequence, start: int, end: int) -> Record:
    shown = [thumbnail(image.source) for image in sequence.images if start <= image.start < end]
    return {"images": shown} if shown else {}


def _conversations(episode: Episode, renderer: Renderer) -> list[list[Record]]:
    """Split each sequence into what the model read and what it wrote, with each turn's reward."""
    rewards = iter(episode.turn_rewards)
    conversations = []
    for sequence in episode.sequences:
        parts: list[Record] = []
        for (_, last), (start, end) in itertools.pairwise([(0, 0), *sequence.turn_spans]):
            context = {"role": "context", "text": _as_read(sequence, last, start, renderer)}
            parts.append(context | _thumbnails(sequence, last, start))
            text = renderer.decode(sequence.tokens[start:end], skip_special=False)
            parts.append({"role": "model", "text": text, "reward": next(rewards, None)})
        conversations.append(parts)
    return conversations
