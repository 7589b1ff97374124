"""The run's folder: its config, metrics and sample dumps."""

import itertools
import math
from pathlib import Path

from megarl.config import to_yaml
from megarl.errors import UserError
from megarl.job import Job
from megarl.metrics import Metrics
from megarl.output.progress import Progress
from megarl.output.samples import json_lines, sample_records
from megarl.output.trackers import Trackers
from megarl.records import Experience, Key

_RESULTS = ("metrics.jsonl", "config.yaml", "samples", "hf", "tensorboard")


class RunFolder:
    """All ranks call its methods; rank 0 writes."""

    def __init__(self, job: Job) -> None:
        self.job, self.writes = job, job.world.rank == 0
        self.path = Path(job.config.trainer.output_dir).expanduser()
        self._progress = Progress(job.steps)
        if not self.writes:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._set_earlier_run_aside()
            (self.path / "config.yaml").write_text(to_yaml(job.config), encoding="utf-8")
        except OSError as error:
            raise UserError(f"trainer.output_dir: cannot write there: {error}") from None
        self._trackers = Trackers(job.config, self.path)

    def _set_earlier_run_aside(self) -> None:
        if not (self.path / "metrics.jsonl").exists():
            return
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        target.mkdir(parents=True)
        for name in _RESULTS:
            if (self.path / name).exists():
                (self.path / name).rename(target / name)
        self.job.world.say(f"moved the results of an earlier run to {target}")

    def log(self, step: int, metrics: Metrics) -> None:
        if not self.writes or not metrics:
            return
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json_lines([{"step": step} | dict.fromkeys(metrics) | finite]))
        self._trackers.log(step, finite)
        for line in self._progress.lines(step, metrics):
            self.job.world.say(line)

    def dump(
        self,
        step: int,
        experience: Experience,
        rewards: dict[Key, float],
        advantages: dict[Key, float],
    ) -> None:
        mine = [
            record | {"reward": rewards[summary.key], "advantage": advantages[summary.key]}
            for summary, record in sample_records(self.job, experience)
        ]
        records = itertools.chain.from_iterable(self.job.world.gather(mine))
        if self.writes:
            (self.path / "samples").mkdir(exist_ok=True)
            ordered = sorted(records, key=lambda record: (record["group"], record["sample"]))
            (self.path / "samples" / f"step_{step}.jsonl").write_text(json_lines(ordered))

    def close(self) -> None:
        if self.writes:
            self._trackers.close()
