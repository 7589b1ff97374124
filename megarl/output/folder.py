"""The run's folder: its config, metrics and sample dumps."""

import itertools
import json
import math
from pathlib import Path

from megarl.checkpoint.resume import Resume, shelf_of
from megarl.checkpoint.shelf import step_of
from megarl.config import to_yaml
from megarl.credit import Credit
from megarl.errors import UserError
from megarl.job import Job
from megarl.metrics import Metrics
from megarl.output.progress import Progress
from megarl.output.samples import json_lines, sample_records
from megarl.output.trackers import Trackers
from megarl.records import Experience

_RESULTS = ("checkpoints", "metrics.jsonl", "config.yaml", "samples", "hf", "tensorboard")


class RunFolder:
    """All ranks call its methods; rank 0 writes."""

    def __init__(self, job: Job, resume: Resume | None) -> None:
        self.job, self.path, self.writes = job, job.output_dir, job.world.rank == 0
        self._progress = Progress(job.steps)
        if not self.writes:
            return
        if any(job.spec.folder.is_relative_to((self.path / name).resolve()) for name in _RESULTS):
            raise UserError("model.path lies among this run's results. Change trainer.output_dir.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if resume and resume.folder.resolve().parent == shelf_of(job).folder.resolve():
                self._go_back_to(resume.manifest.step)
            elif (self.path / "metrics.jsonl").exists() or shelf_of(job).published():
                self._set_aside([self.path / name for name in _RESULTS])
            (self.path / "config.yaml").write_text(to_yaml(job.config), encoding="utf-8")
        except OSError as error:
            raise UserError(f"trainer.output_dir: cannot write there: {error}") from None
        self._trackers = Trackers(job.config, self.path)

    def _set_aside(self, paths: list[Path]) -> Path:
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        target.mkdir(parents=True)
        for path in paths:
            if path.exists():
                path.rename(target / path.name)
        self.job.world.say(f"moved earlier results to {target}")
        return target

    def _go_back_to(self, step: int) -> None:
        """Forget what happened after the checkpoint. Its own step is logged again from it."""
        file = self.path / "metrics.jsonl"
        text = file.read_text() if file.exists() else ""
        if later := [p for p in shelf_of(self.job).published() if (step_of(p) or 0) > step]:
            (self._set_aside(later) / file.name).write_text(text)
        whole_lines = text.split("\n")[:-1]  # a kill may have torn the last
        draft = file.with_suffix(".draft")
        draft.write_text(json_lines(m for m in map(json.loads, whole_lines) if m["step"] < step))
        draft.replace(file)
        for dump in self.path.glob("samples/step_*.jsonl"):
            if (step_of(dump.with_suffix("")) or 0) > step:
                dump.unlink()

    def log(self, step: int, metrics: Metrics) -> None:
        if not self.writes or not metrics:
            return
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json_lines([{"step": step} | dict.fromkeys(metrics) | finite]))
        self._trackers.log(step, finite)
        for line in self._progress.lines(step, metrics):
            self.job.world.say(line)

    def dump(self, step: int, experience: Experience, credit: Credit) -> None:
        mine = [
            record | {"reward": credit.rewards[row.key], "advantage": credit.advantages[row.key]}
            for row, record in sample_records(self.job, experience)
        ]
        records = itertools.chain.from_iterable(self.job.world.gather(mine))
        if self.writes:
            (self.path / "samples").mkdir(exist_ok=True)
            ordered = sorted(records, key=lambda record: (record["group"], record["sample"]))
            (self.path / "samples" / f"step_{step}.jsonl").write_text(json_lines(ordered))

    def close(self) -> None:
        if self.writes:
            self._trackers.close()
