"""Manages a run's `trainer.output_dir`: its config, its metrics, and earlier runs' results."""

import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml

from megarl.checkpoint.manager import CheckpointManager, step_of
from megarl.checkpoint.migrations import run_folder as migrations
from megarl.checkpoint.origin import ORIGIN, Origin, read_origin, write_origin
from megarl.checkpoint.resume import Resume
from megarl.config import Config, scrubbed_yaml, stored_settings, to_yaml
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.observability.ledger import Ledger
from megarl.observability.progress import Progress
from megarl.observability.report.runs import EXAMPLES, ROLLOUTS, read_records
from megarl.observability.trackers import RUN_IDS, Trackers
from megarl.record import upkeep
from megarl.record.files import RECORD
from megarl.record.unusual import Mark
from megarl.types import Metrics
from megarl.utils.errors import UserError

Record = dict[str, Any]
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
WORKER_LOGS = "worker_logs"
BEST = "best"
PROFILES = "profiles"
_FINAL_MODELS = ("hf", "adapter")
_LOGS = ("checkpoints", METRICS, EXAMPLES, ROLLOUTS)
_RESULTS = (
    *(*_LOGS, CONFIG, ORIGIN, RECORD, "samples", "tensorboard", PROFILES, WORKER_LOGS),
    *(*_FINAL_MODELS, BEST),
)


def json_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


class RunFolder:
    """Writes a run's files, and never overwrites a user's own or an earlier run's results.

    All ranks call its methods, and rank 0 writes. Leaving it as a context closes the trackers.
    """

    def __init__(self, world: World, config: Config) -> None:
        self.world = world
        self.path = Path(config.trainer.output_dir).expanduser()
        self.writes = world.rank == 0
        self.checkpoints = CheckpointManager(self.path / "checkpoints")
        self.worker_logs = self.path / WORKER_LOGS
        self.profiles = self.path / PROFILES
        self._config = config
        self._trackers: Trackers | None = None

    def refuse_foreign_entries(self) -> None:
        """Refuse a folder in which the run would overwrite something that megarl did not write."""
        if not self.writes:
            return
        self._ledger = Ledger(self.path)
        if self._ledger.is_new:
            results = [*_RESULTS, RUN_IDS]
            names = migrations.written_entries(self.path, self._stored(), results, list(_LOGS))
            self._ledger.entries = {name: {} for name in names}
        foreign = [name for name in self._needed() if self._ledger.is_foreign(name)]
        if foreign:
            raise UserError(
                f"trainer.output_dir: this run would overwrite {', '.join(foreign)} in "
                f"{self.path}, which megarl did not write as it stands. Move that, or choose "
                "another folder."
            )

    def refuse_inputs_inside(self, models: dict[str, Path]) -> None:
        """Refuse to run if an input model lies inside a folder that the run would overwrite."""
        if not self.writes:
            return
        results = [
            (self.path / name).resolve() for name in (*self._needed(), *self._ledger.entries)
        ]
        for key, model in models.items():
            if any(map(model.is_relative_to, results)):
                raise UserError(f"{key} lies among this run's results. Change trainer.output_dir.")

    def open(self, resume: Resume | None, steps: int) -> Metrics:
        """Rewind the output folder to the resumed step, or archive old results, and start trackers.

        Returns, on rank 0, the metrics that the folder had logged for the resumed step.
        """
        self._progress = Progress(steps)
        if not self.writes:
            return {}
        origin = resume.origin if resume else None
        if resume and not self.has_checkpoint(resume.folder):
            resume = None  # it is another run's checkpoint
        logged = self._logged_at(resume.manifest.step) if resume else {}
        try:
            self._make_room(resume)
            self._write_config()
            self._write_origin(origin)
        except OSError as error:
            raise UserError(f"trainer.output_dir: cannot write there: {error}") from None
        self._trackers = Trackers(self._config.trainer, stored_settings(self._config), self.path)
        return logged

    def has_checkpoint(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self.checkpoints.folder.resolve()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._trackers:
            self._trackers.close()

    def log(self, step: int, metrics: Metrics, marks: Iterable[Mark] = ()) -> None:
        """Write a step's metrics to metrics.jsonl and the trackers, and print its progress line."""
        if not self._trackers or not metrics:
            return
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        self.append(METRICS, [{"step": step} | dict.fromkeys(metrics) | finite])
        self._trackers.log(step, finite)
        for line in self._progress.lines(step, metrics):
            self.world.say(line)
        for mark in marks:
            self.world.say(f"step {mark.step} is unusual | {mark} | megarl inspect {self.path}")

    def append(self, name: str, records: list[Record]) -> None:
        """Append records to one of the JSONL files in the run's output folder."""
        if self.writes:
            with (self.path / name).open("a") as file:
                file.write(json_lines(records))

    @contextmanager
    def exporting(self, name: str, step: int) -> Iterator[Path]:
        """This context manager yields the subfolder to export a model to, such as `hf/` or `best/`.

        If the user has a folder of that name, a number is appended to the name.
        """
        since = 0.0
        with failing_together(self.world):
            if self.writes:
                others = (f"{name}_{number}" for number in itertools.count(1))
                names = itertools.chain([name], others)
                name = next(itertools.filterfalse(self._ledger.is_foreign, names))
                self._ledger.claim(name, step=step)
                since = self._ledger.saved_at()
        yield self.path / self.world.all_gather(name)[0]
        if self.writes:
            self._ledger.seal(name, since)

    def set_aside_best(self) -> None:
        """Move the `best/` model to `earlier/`, so that a new best model does not overwrite it."""
        if self.writes and self._is_ours(BEST):
            self._set_aside([self.path / BEST])

    def _needed(self) -> list[str]:
        """List the files and subfolders of the output folder that this run may write or replace."""
        trainer = self._config.trainer
        lora = self._config.model.lora
        optional = {
            RECORD: trainer.record.max_gb,
            "samples": trainer.dump_samples,
            PROFILES: trainer.profile_steps,
            BEST: trainer.keep_best,
            "adapter": lora.rank or lora.adapter,
        }
        always = ["hf", *_LOGS, RUN_IDS, WORKER_LOGS]
        return always + [name for name, is_used in optional.items() if is_used]

    def _is_ours(self, name: str) -> bool:
        return name in self._ledger.entries and not self._ledger.is_foreign(name)

    def _stored(self) -> dict[str, Any]:
        """Read the sections of the output folder's config.yaml, if it has a readable one."""
        try:
            tree = yaml.safe_load(scrubbed_yaml((self.path / CONFIG).read_text("utf-8")))
            return {name: dict(section) for name, section in tree.items()}
        except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError):
            return {}

    def _logged_at(self, step: int) -> Metrics:
        for line in read_records(self.path / METRICS):
            if line.pop("step") == step:
                return {name: math.nan if value is None else value for name, value in line.items()}
        return {}

    def _make_room(self, resume: Resume | None) -> None:
        """Move earlier results that this run would overwrite to the output folder's `earlier/`."""
        last = max((line["step"] for line in read_records(self.path / METRICS)), default=None)
        models = self._models_without_checkpoint(resume, last)
        if models:
            self._refuse_other_settings(models[0], last)
        has_best = self._is_ours(BEST) and (self.path / BEST).exists()
        if resume:
            self._go_back_to(resume.manifest.step, models)
        elif last is not None or self.checkpoints.published() or models or has_best:
            self._set_aside([self.path / name for name in _RESULTS if self._is_ours(name)])
        elif self._is_ours(RECORD):  # of a job that ended in its first step
            upkeep.rewind(self.path, 0)

    def _write_config(self) -> None:
        """Write the run's config.yaml, and list the files that it will write as megarl's own."""
        file = self.path / CONFIG
        text = to_yaml(self._config).encode()
        # The user's own may be the very file of --config, so it is moved and not refused.
        if file.exists() and file.read_bytes() != text and not self._wrote_config():
            self._set_aside([file])
        names = self._needed()
        if "tensorboard" in self._config.trainer.trackers:
            names.append("tensorboard")
        for name in names:
            if name not in (*_FINAL_MODELS, BEST) and not self._ledger.is_foreign(name):
                self._ledger.entries[name] = {}
        self._ledger.claim(CONFIG, checksum=zlib.crc32(text))
        file.write_bytes(text)

    def _write_origin(self, origin: Origin | None) -> None:
        """Record where a fork came from, and leave no such record in any other run's folder."""
        file = self.path / ORIGIN
        if origin:
            if self._ledger.is_foreign(ORIGIN):
                self._set_aside([file])
            self._ledger.claim(ORIGIN)
            write_origin(self.path, origin)
        elif ORIGIN in self._ledger.entries and read_origin(self.path):
            self._set_aside([file])

    def _wrote_config(self) -> bool:
        if CONFIG not in self._ledger.entries:
            return False
        checksum = zlib.crc32((self.path / CONFIG).read_bytes())
        return bool(self._ledger.entries[CONFIG].get("checksum", checksum) == checksum)

    def _models_without_checkpoint(self, resume: Resume | None, last: int | None) -> list[Path]:
        """List the exported models in the output folder that this run does not continue from."""

        def is_continued(name: str) -> bool:
            if resume is None:
                return False
            exported = self._ledger.entries[name].get("step")
            if exported is None:
                return migrations.ends_its_run(resume.manifest, last or 0)
            return bool(exported <= resume.manifest.step)

        present = [n for n in _FINAL_MODELS if self._is_ours(n) and (self.path / n).exists()]
        return [self.path / name for name in present if not is_continued(name)]

    def _refuse_other_settings(self, model: Path, last: int | None) -> None:
        """Refuse to start a different config in a finished run's folder, as a likely mistake."""
        is_final = self._ledger.entries[model.name].get("step", last) == last
        if not is_final or self._config.trainer.resume != "auto":
            return
        now = yaml.safe_load(to_yaml(self._config))
        changed = [
            f"{section}.{key}"
            for section, values in self._stored().items()
            for key, value in values.items()
            if _differs(value, now.get(section, {}).get(key, value))
            and (section != "trainer" or key == "seed")
        ]
        if changed:
            raise UserError(
                f"{self.path} holds a finished run with another {', '.join(changed)}, and {model} "
                "is the only copy of its final model. Choose another trainer.output_dir, or set "
                "trainer.resume=never, which moves that run to earlier/."
            )

    def _set_aside(self, paths: list[Path]) -> Path:
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        target.mkdir(parents=True)
        for path in paths:
            if path.exists():
                path.rename(target / path.name)
            if path.name in (*_FINAL_MODELS, BEST):
                del self._ledger.entries[path.name]
        self.world.say(f"moved earlier results to {target}")
        return target

    def _go_back_to(self, step: int, models: list[Path]) -> None:
        """Rewind the run's logs to a checkpoint's step, and archive the later results."""
        file = self.path / METRICS
        later = [path for path in self.checkpoints.published() if (step_of(path) or 0) > step]
        earlier = None
        if later or models:
            earlier = self._set_aside(later + models)
            (earlier / METRICS).write_text(json_lines(read_records(file)))
        if self._is_ours(RECORD):
            upkeep.rewind(self.path, step, earlier)
        _keep_lines_before(file, step)
        for name in (EXAMPLES, ROLLOUTS):
            _keep_lines_before(self.path / name, step + 1)
        if self._is_ours("samples"):
            for dump in self.path.glob("samples/step_*.jsonl"):
                if (step_of(dump.with_suffix("")) or 0) > step:
                    dump.unlink()


def _differs(then: Any, now: Any) -> bool:
    """Tell whether a saved config value differs from the current one, ignoring newly added keys."""
    if isinstance(then, dict) and isinstance(now, dict) and then:
        return any(_differs(value, now.get(key)) for key, value in then.items())
    return bool(then != now)


def _keep_lines_before(file: Path, step: int) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("w") as stream:
        stream.writelines(json_lines([line]) for line in read_records(file) if line["step"] < step)
    draft.replace(file)
