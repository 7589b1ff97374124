"""The run's folder (`trainer.output_dir`): its config, its metrics, and what earlier runs left."""

import itertools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from megarl.checkpoint.manager import CheckpointManager, step_of
from megarl.checkpoint.resume import Resume
from megarl.distributed.world import World
from megarl.observability.progress import Progress
from megarl.observability.report.runs import EXAMPLES, ROLLOUTS, read_records
from megarl.observability.trackers import Trackers
from megarl.types import Metrics
from megarl.utils.errors import UserError

Record = dict[str, Any]
_RESULTS = (
    "checkpoints",
    "metrics.jsonl",
    "config.yaml",
    "samples",
    "hf",
    "adapter",
    "tensorboard",
    EXAMPLES,
    ROLLOUTS,
)


def json_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


class RunFolder:
    """All ranks call its methods; rank 0 writes. Leaving it as a context closes the trackers."""

    def __init__(
        self, world: World, path: Path, checkpoints: CheckpointManager, steps: int
    ) -> None:
        self.world, self.path, self.writes = world, path, world.rank == 0
        self._checkpoints, self._progress = checkpoints, Progress(steps)
        self._trackers: Trackers | None = None

    def open(
        self,
        config_yaml: str,
        models: dict[str, Path],
        resume: Resume | None,
        start_trackers: Callable[[], Trackers],
    ) -> None:
        """Go back to the resumed step, or set earlier results aside. `models` must stay put."""
        if not self.writes:
            return
        for key, model in models.items():
            if any(model.is_relative_to((self.path / name).resolve()) for name in _RESULTS):
                raise UserError(f"{key} lies among this run's results. Change trainer.output_dir.")
        config = self.path / "config.yaml"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if resume and resume.folder.resolve().parent == self._checkpoints.folder.resolve():
                self._go_back_to(resume.manifest.step)
            elif (self.path / "metrics.jsonl").exists() or self._checkpoints.published():
                self._set_aside([self.path / name for name in _RESULTS])
            elif config.exists() and config.read_bytes() != config_yaml.encode():  # the user's own
                self._set_aside([config])
            config.write_text(config_yaml, encoding="utf-8")
        except OSError as error:
            raise UserError(f"trainer.output_dir: cannot write there: {error}") from None
        self._trackers = start_trackers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._trackers:
            self._trackers.close()

    def log(self, step: int, metrics: Metrics) -> None:
        if not self._trackers or not metrics:
            return
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        self.append("metrics.jsonl", [{"step": step} | dict.fromkeys(metrics) | finite])
        self._trackers.log(step, finite)
        for line in self._progress.lines(step, metrics):
            self.world.say(line)

    def append(self, name: str, records: list[Record]) -> None:
        if self.writes:
            with (self.path / name).open("a") as file:
                file.write(json_lines(records))

    def _set_aside(self, paths: list[Path]) -> Path:
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        target.mkdir(parents=True)
        for path in paths:
            if path.exists():
                path.rename(target / path.name)
        self.world.say(f"moved earlier results to {target}")
        return target

    def _go_back_to(self, step: int) -> None:
        """Forget what happened after the checkpoint. Its own step is logged again from it."""
        file = self.path / "metrics.jsonl"
        if later := [p for p in self._checkpoints.published() if (step_of(p) or 0) > step]:
            (self._set_aside(later) / file.name).write_text(json_lines(read_records(file)))
        _keep_lines_before(file, step)
        for name in (EXAMPLES, ROLLOUTS):
            _keep_lines_before(self.path / name, step + 1)
        for dump in self.path.glob("samples/step_*.jsonl"):
            if (step_of(dump.with_suffix("")) or 0) > step:
                dump.unlink()


def _keep_lines_before(file: Path, step: int) -> None:
    draft = file.with_suffix(".draft")
    draft.write_text(json_lines(line for line in read_records(file) if line["step"] < step))
    draft.replace(file)
