"""Sends metrics to TensorBoard, W&B and MLflow, through accelerate's trackers."""

import json
import os
from pathlib import Path
from typing import Any

from megarl.config import TrainerConfig, scrubbed_settings
from megarl.config.loading import print_note
from megarl.types import Metrics
from megarl.utils.errors import UserError
from megarl.utils.secrets import hide_secrets

RUN_IDS = "trackers.json"
_WANDB_AXIS = "training/global_step"

Settings = dict[str, int | float | str]


class Trackers:
    """This sends a run's metrics to each tracker of `trainer.trackers`, from the first rank.

    A resumed job continues its runs in the trackers. A job counts as resumed if its folder still
    has a metrics.jsonl, which a new run has set aside.

    Args:
        keys: the run's `stored_settings`, which the trackers show as its hyperparameters.
        folder: the run's folder.
    """

    def __init__(self, config: TrainerConfig, keys: dict[str, Any], folder: Path) -> None:
        ids_file = folder / RUN_IDS
        if not (folder / "metrics.jsonl").exists():
            ids_file.unlink(missing_ok=True)
        settings = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in scrubbed_settings(keys).items()
        }
        self._trackers: list[_Tracker] = []
        for name in config.trackers:
            run_ids = _read_run_ids(ids_file)
            entry = f"{name}/{hide_secrets(config.project)}"
            tracker = _TRACKERS[name](config.project, folder, settings, run_ids.get(entry))
            self._trackers.append(tracker)
            if tracker.run_id:
                draft = ids_file.with_suffix(".draft")
                draft.write_text(json.dumps(run_ids | {entry: tracker.run_id}) + "\n")
                draft.replace(ids_file)

    def log(self, step: int, metrics: Metrics) -> None:
        for tracker in self._trackers:
            tracker.log(step, metrics)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.backend.finish()


def _read_run_ids(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot read {file}: {error}. Delete it to start new runs.") from None


class _Tracker:
    """This wraps one of accelerate's trackers. `run_id` names its run, if the service has runs."""

    run_id: str | None = None

    def _start(self, kind: str, *arguments: Any, resume: Settings, **options: Any) -> None:
        """Start accelerate's tracker for a service, and begin a new run if none can be continued.

        Args:
            kind: the service's name in accelerate, such as "WandB".
            resume: the further options that continue a run. It is empty for a new run.
        """
        from accelerate import PartialState, tracking

        PartialState()  # its logger asks for this; it finds the process group and changes nothing
        self.backend = getattr(tracking, f"{kind}Tracker")(*arguments, **options, **resume)
        try:
            self.backend.start()
        except Exception as error:  # say, the run was deleted; that must not stop a requeued job
            if not resume:
                raise
            print_note(f"{kind} starts a new run: {error}")
            self._start(kind, *arguments, resume={}, **options)

    def log(self, step: int, metrics: Metrics) -> None:
        self.backend.log(metrics, step=step)


class _TensorBoard(_Tracker):
    def __init__(self, project: str, folder: Path, settings: Settings, run_id: str | None) -> None:
        self._start("TensorBoard", project, folder / "tensorboard", resume={})
        self.backend.store_init_configuration(settings)


class _WandB(_Tracker):
    def __init__(self, project: str, folder: Path, settings: Settings, run_id: str | None) -> None:
        resume: Settings = {}
        if run_id:
            resume = {"id": os.environ.get("WANDB_RUN_ID", run_id), "resume": "allow"}
        options = {
            "name": folder.resolve().name,
            "dir": str(folder),
            # W&B's metadata holds the command line, and with it any secret in an argument.
            "settings": {"x_disable_meta": True},
        }
        try:
            self._start("WandB", project, resume=resume, **options)
        except Exception as error:  # no login or no network, as on most compute nodes
            reason = str(error).strip().partition("\n")[0]
            print_note(f"W&B logs offline, for `wandb sync`: {reason}")
            self._start("WandB", project, resume={}, mode="offline", **options)
        self.backend.store_init_configuration(settings)
        run = self.backend.run
        run.define_metric("*", step_metric=_WANDB_AXIS)
        self.run_id = run.id
        self._next_row = run.step if run.resumed else 0

    def log(self, step: int, metrics: Metrics) -> None:
        # W&B drops a step that it has seen, and a resumed job repeats those after its checkpoint.
        # So W&B's own step only counts rows, and the charts get an axis of their own.
        row = max(step, self._next_row)
        self.backend.log(metrics | {_WANDB_AXIS: step}, step=row, commit=True)
        self._next_row = row + 1


class _MLflow(_Tracker):
    def __init__(self, project: str, folder: Path, settings: Settings, run_id: str | None) -> None:
        import mlflow  # type: ignore[import-not-found, unused-ignore]

        resume: Settings = {"run_id": run_id} if run_id else {}
        try:
            self._start("MLflow", project, run_name=folder.resolve().name, resume=resume)
        except Exception as error:  # each of its stores raises its own
            raise UserError(
                f"trainer.trackers: MLflow cannot start: {error}\nCheck MLFLOW_TRACKING_URI."
            ) from None
        run = self.backend.active_run
        self.run_id = run.info.run_id
        # MLflow refuses to change a parameter, so a key that a resume has changed becomes a tag.
        stored = run.data.params
        new = {key: value for key, value in settings.items() if key not in stored}
        changed = {
            key: value
            for key, value in settings.items()
            if key in stored and stored[key] != str(value)
        }
        self.backend.store_init_configuration(new)
        if changed:
            mlflow.set_tags(changed)

    def log(self, step: int, metrics: Metrics) -> None:
        # MLflow refuses "@" in a name.
        super().log(step, {name.replace("@", "_at_"): value for name, value in metrics.items()})


_TRACKERS: dict[str, type[_TensorBoard | _WandB | _MLflow]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
    "mlflow": _MLflow,
}
