"""The run's folder: its config, metrics and sample dumps."""

import itertools
import math
from collections import deque
from dataclasses import replace
from pathlib import Path

from megarl.builder import Job
from megarl.checkpoint.manager import step_of
from megarl.checkpoint.resume import Resume, shelf_of
from megarl.config import to_yaml
from megarl.learners.credit import Advantages
from megarl.models import adapters, files
from megarl.models.files import NamedTensors
from megarl.observability.metrics import Metrics
from megarl.observability.progress import Progress
from megarl.observability.report.runs import EXAMPLES, ROLLOUTS, read_records
from megarl.observability.samples import Record, json_lines, sample_records
from megarl.observability.trackers import Trackers
from megarl.rollout.simulation import lengths_of
from megarl.types import Rollout
from megarl.utils.errors import UserError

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
_STEPS_WITH_EXAMPLES, _EXAMPLES_A_STEP = 20, 8


class RunFolder:
    """All ranks call its methods; rank 0 writes."""

    def __init__(self, job: Job, resume: Resume | None) -> None:
        self.job, self.path, self.writes = job, job.output_dir, job.world.rank == 0
        self._progress = Progress(job.steps)
        if not self.writes:
            return
        if any(job.spec.folder.is_relative_to((self.path / name).resolve()) for name in _RESULTS):
            raise UserError("model.path lies among this run's results. Change trainer.output_dir.")
        config, text = self.path / "config.yaml", to_yaml(job.config)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if resume and resume.folder.resolve().parent == shelf_of(job).folder.resolve():
                self._go_back_to(resume.manifest.step)
            elif (self.path / "metrics.jsonl").exists() or shelf_of(job).published():
                self._set_aside([self.path / name for name in _RESULTS])
            elif config.exists() and config.read_bytes() != text.encode():  # the user's own
                self._set_aside([config])
            config.write_text(text, encoding="utf-8")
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
        if later := [p for p in shelf_of(self.job).published() if (step_of(p) or 0) > step]:
            (self._set_aside(later) / file.name).write_text(json_lines(read_records(file)))
        _keep_lines_before(file, step)
        for name in (EXAMPLES, ROLLOUTS):
            _keep_lines_before(self.path / name, step + 1)
        for dump in self.path.glob("samples/step_*.jsonl"):
            if (step_of(dump.with_suffix("")) or 0) > step:
                dump.unlink()

    def log(self, step: int, metrics: Metrics) -> None:
        if not self.writes or not metrics:
            return
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        self._append("metrics.jsonl", [{"step": step} | dict.fromkeys(metrics) | finite])
        self._trackers.log(step, finite)
        for line in self._progress.lines(step, metrics):
            self.job.world.say(line)

    def keep_samples(self, step: int, experience: Rollout, credit: Advantages) -> None:
        if self.job.config.trainer.dump_samples:
            self._dump(step, experience, credit)
        if self.writes:
            replicas = self.job.world.size // self.job.config.rollout.tensor_parallel
            line = {"step": step, "replicas": replicas, "cost": experience.engine_cost}
            self._append(ROLLOUTS, [line | {"lengths": lengths_of(experience.summaries)}])
        every = math.ceil(self.job.steps / _STEPS_WITH_EXAMPLES)
        if self.writes and (step in (1, self.job.steps) or step % every == 0):
            self._add_examples(step, experience)

    def _add_examples(self, step: int, experience: Rollout) -> None:
        """One group that lies on this rank, for `megarl report`."""
        keys = sorted(experience.held)
        held = {
            key: experience.held[key] for key in keys[:_EXAMPLES_A_STEP] if key[0] == keys[0][0]
        }
        shown = ("prompt", "response", "score", "finish")
        records = sample_records(self.job, replace(experience, held=held))
        self._append(EXAMPLES, [{"step": step} | {k: r[k] for k in shown} for _, r in records])

    def _append(self, name: str, records: list[Record]) -> None:
        with (self.path / name).open("a") as file:
            file.write(json_lines(records))

    def _dump(self, step: int, experience: Rollout, credit: Advantages) -> None:
        mine = [
            record | {"reward": credit.rewards[row.key], "advantage": credit.advantages[row.key]}
            for row, record in sample_records(self.job, experience)
        ]
        records = itertools.chain.from_iterable(self.job.world.gather(mine))
        if self.writes:
            (self.path / "samples").mkdir(exist_ok=True)
            ordered = sorted(records, key=lambda record: (record["group"], record["sample"]))
            (self.path / "samples" / f"step_{step}.jsonl").write_text(json_lines(ordered))

    def write_model(self, tensors: NamedTensors) -> None:
        if self.writes:
            files.write_model(self.path / "hf", self.job.spec, self.job.text.tokenizer, tensors)
        deque(tensors, maxlen=0)  # the other ranks take part in gathering them
        self.job.world.say(f"wrote the trained model to {self.path / 'hf'}")

    def write_adapter(self, tensors: NamedTensors) -> None:
        if self.writes:
            base = self.job.config.model.path
            adapters.write_adapter(self.path / "adapter", self.job.actor_spec, base, tensors)
        deque(tensors, maxlen=0)

    def close(self) -> None:
        if self.writes:
            self._trackers.close()


def _keep_lines_before(file: Path, step: int) -> None:
    draft = file.with_suffix(".draft")
    draft.write_text(json_lines(line for line in read_records(file) if line["step"] < step))
    draft.replace(file)
