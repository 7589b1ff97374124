"""TensorBoard, W&B and MLflow, through accelerate's trackers."""

from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.loading import flatten
from megarl.observability.metrics import Metrics


class Trackers:
    """For rank 0 alone."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._trackers = [_start(name, config, folder) for name in config.trainer.trackers]

    def log(self, step: int, metrics: Metrics) -> None:
        for tracker in self._trackers:
            at_sign = "_at_" if tracker.name == "mlflow" else "@"  # MLflow refuses it in a name
            tracker.log({k.replace("@", at_sign): v for k, v in metrics.items()}, step=step)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()


def _start(name: str, config: Config, folder: Path) -> Any:
    from accelerate import PartialState, tracking

    PartialState()  # its logger asks for this; it finds the process group and changes nothing
    project = config.trainer.project
    if name == "tensorboard":
        tracker = tracking.TensorBoardTracker(project, folder / "tensorboard")
    elif name == "wandb":
        tracker = tracking.WandBTracker(project, name=folder.resolve().name, dir=str(folder))
    else:
        tracker = tracking.MLflowTracker(project, run_name=folder.resolve().name)
    tracker.start()
    plain = (int, float, str)
    settings = {k: v if isinstance(v, plain) else str(v) for k, v in flatten(config).items()}
    tracker.store_init_configuration(settings)
    return tracker
