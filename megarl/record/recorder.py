"""Writes a run's record beside the training, and marks its unusual steps as they come."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from megarl.config import TrainerConfig
from megarl.distributed.world import World
from megarl.record import episodes, files, retention, unusual, updates
from megarl.record.journal import Journal, StepNotes
from megarl.record.retention import Retention
from megarl.record.upkeep import Upkeep
from megarl.types import EpisodeOutline, Rollout
from megarl.utils.errors import UserError
from megarl.utils.secrets import hide_secrets

LONGEST_TEXT = 4000  # characters of a failure or of a reward's text
_GIB = 2**30


class Recorder:
    """Records each step of a run in a background thread. All ranks call each method together.

    A write has until the end of the next step, so training waits only for a disk that cannot keep
    up. A write that fails costs that step's record, and does not end the run. As a context it
    records the error that ends a run within a step.

    Args:
        run: the run's folder.
        journal: the policy's. Without one, steps are marked but not recorded.
        settings, folders: as `RecordedStep` has them.
    """

    def __init__(
        self,
        world: World,
        run: Path,
        config: TrainerConfig,
        journal: Journal | None,
        settings: dict[str, Any],
        folders: dict[str, str],
    ) -> None:
        self._world = world
        self._run = run
        self._config = config
        self._journal = journal
        self._trainer = (settings, folders)
        self._writer = ThreadPoolExecutor(1, "record")
        self._writes: list[Future[None]] = []
        self._upkeep = Upkeep(run, config.record.max_gb * _GIB)
        self._warnings: list[str] = []
        self._said: set[str] = set()
        self._last_step = 0
        self._unfinished: tuple[int, Callable[[], list[EpisodeOutline]]] | None = None
        self._marker = unusual.Marker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._writer.shutdown()
        if isinstance(error, Exception) and self._unfinished and self._journal:
            step, outlines = self._unfinished
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            crash = {"step": step, "summary": _storable(f"{kind}{error}").partition("\n")[0]}
            with contextlib.suppress(OSError):  # the other ranks may be gone, so none is asked
                if not (self._run / files.CRASH).exists():  # later errors are of the lost rank
                    files.write_json(self._run / files.CRASH, crash)
                self._write_episodes(step, outlines(), parts=None)

    def add_start(self, tokenizer: Any, start: dict[str, Any] | None) -> None:
        """Record the tokenizer, and for a new run the weights from which it begins."""
        if self._world.rank != 0 or not self._journal:
            return
        if start:
            self._submit(functools.partial(files.write_json, self._run / files.START, start))
        if hasattr(tokenizer, "backend_tokenizer"):
            text = tokenizer.backend_tokenizer.to_str()
            self._submit(functools.partial(_write_text, self._run / files.TOKENIZER, text))

    def begin_step(self, step: int, outlines: Callable[[], list[EpisodeOutline]]) -> None:
        """Say how to get a step's episodes so far, in case that an error ends the run in it."""
        self._unfinished = (step, outlines)

    def add_step(self, step: int, rollout: Rollout) -> None:
        """Begin to write this rank's part of a trained step."""
        self._unfinished = None
        if not self._journal:
            return
        outlines = [*rollout.outlines(), *rollout.dropped_outlines]
        notes = self._journal.take(rollout)
        self.wait()
        own = (bool(outlines), bool(notes.sequences), bool(notes.outputs), self._warnings)
        has_episodes, has_sequences, has_outputs, warnings = zip(
            *self._world.all_gather(own), strict=True
        )
        self._warn(warning for of_rank in warnings for warning in of_rank)
        self._warnings = []
        self._last_step = step

        if self._world.rank == 0:
            if step > unusual.FIRST_STEPS:  # until then any of them may yet be marked
                # Every rank has now written all earlier steps.
                self._submit(functools.partial(self._tidy, step - 1, self._retention()))
            ranks = [_true_at(has_sequences), _true_at(has_outputs)]
            described = updates.RecordedStep(step, notes.operations, *self._trainer, *ranks)
            self._submit(functools.partial(updates.write_step, self._run, described))
        self._submit(functools.partial(self._write_episodes, step, outlines, sum(has_episodes)))
        self._submit(functools.partial(self._write_updates, step, notes))

    def mark(self, step: int, metrics: unusual.Line) -> list[unusual.Mark]:
        """Judge a finished step on rank 0, and return any new marks."""
        if self._world.rank != 0 or step == 0:
            return []
        return self._marker.add(step, metrics)

    def held_checkpoints(self) -> set[int]:
        """Return, on rank 0, the steps of the checkpoints that the most unusual steps need."""
        return self._retention().held_checkpoints if self._journal else set()

    def wait(self) -> None:
        """Wait for this rank's writes. A checkpoint does, since no resume repeats earlier steps."""
        writes = self._writes
        self._writes = []
        for write in writes:
            try:
                write.result()
            except Exception as error:  # also for what a training loop has put into an episode
                self._warnings.append(f"a part of a step is missing from record/: {error}")

    def finish(self) -> None:
        """Complete the record of a run that ends in order."""
        self._unfinished = None
        self.wait()
        warnings = self._world.all_gather(self._warnings)
        self._warnings = []
        if self._world.rank == 0 and self._last_step:
            self._submit(functools.partial(self._tidy, self._last_step, self._retention()))
            self.wait()
        self._warn(warning for of_rank in (*warnings, self._warnings) for warning in of_rank)

    def _submit(self, write: Callable[[], None]) -> None:
        self._writes.append(self._writer.submit(write))

    def _warn(self, warnings: Iterable[str]) -> None:
        """Print each kind of warning once."""
        for warning in warnings:
            kind = warning.partition(":")[0]
            if kind not in self._said:
                self._said.add(kind)
                self._world.say(f"warning: {warning}")

    def _retention(self) -> Retention:
        return Retention(
            files.numbered_steps(self._run / "checkpoints"),
            self._config.keep_checkpoints,
            self._marker.steps_to_hold(self._config.record.unusual_steps),
            unusual.most_unusual(self._marker.marks, retention.STEPS_KEPT_FOR_READING),
        )

    def _tidy(self, last_step: int, needs: Retention) -> None:
        if self._upkeep.tidy(last_step, needs):
            self._warnings.append(
                f"record/ has reached trainer.record.max_gb={self._config.record.max_gb:g}: some "
                "steps since the last checkpoint cannot be replayed. Raise that key, or lower "
                "trainer.save_every."
            )

    def _write_episodes(self, step: int, outlines: list[EpisodeOutline], parts: int | None) -> None:
        if outlines:
            rows = [_row(step, outline) for outline in outlines]
            episodes.write_part(self._run, step, self._world.rank, rows, parts)

    def _write_updates(self, step: int, notes: StepNotes) -> None:
        if notes.sequences:
            updates.write_sequences(self._run, step, self._world.rank, notes.sequences)
        if notes.outputs:
            updates.write_outputs(self._run, step, self._world.rank, notes.outputs)


def _true_at(flags: Iterable[bool]) -> list[int]:
    return [rank for rank, flag in enumerate(flags) if flag]


def _write_text(file: Path, text: str) -> None:
    with files.drafting(file) as draft:
        draft.write_text(text, "utf-8")


def _row(step: int, outline: EpisodeOutline) -> episodes.Row:
    summary = outline.summary
    row: episodes.Row = {
        "step": step,
        "task": summary.task,
        "row": outline.row,
        "group": summary.group,
        "sample": summary.index,
        "parts": {},
        "reward": None if outline.reward is None else float(outline.reward),
        "advantage": None if outline.advantage is None else float(outline.advantage),
        "length": summary.sampled,
        "prompt_length": summary.prompt_length,
        "stale_tokens": summary.stale,
        "turns": summary.turns,
        "finish": summary.finish,
        "texts": {_storable(name): _storable(text) for name, text in outline.texts.items()},
        "in_batch": outline.in_batch,
    }
    score = summary.score
    if score:
        row["score"] = score.value
        row["parts"] = {_storable(name): value for name, value in score.extras.items()}
        row["no_score"] = score.why_none
        row["failure"] = None if score.failure is None else _storable(score.failure)
    return row


def _storable(text: str) -> str:
    """Return a text of users' code without secrets, as valid Unicode and of a bounded length."""
    text = hide_secrets(text).encode("utf-8", "replace").decode()
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2  # a traceback's cause stands at its end
    return f"{text[:half]}[{len(text) - 2 * half} characters left out]{text[-half:]}"
