"""`trainer.keep_best`: keeps the model with the best value of a validation metric in `best/`."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.distributed.runtime import failing_together
from megarl.observability.run_folder import BEST, RunFolder
from megarl.types import Metrics

RECORD = "best.json"
_FINGERPRINT = ".validation"  # of the rows and the reward that gave the record
_LOWER_IS_BETTER = ("loss", "reverse_kl")


@dataclass
class BestModel:
    """Exports the model whenever a validation beats all earlier ones. All ranks call it together.

    The record lies beside the model, so a resumed run competes with what is really there.

    Attributes:
        validation: a fingerprint of the rows and the reward that the metric is taken with.
        save: writes the model into a folder.
        has_same_files: the run goes on with the `data.val_files` that it had. A record without a
            fingerprint is then taken to be of the same rows.
    """

    folder: RunFolder
    metric: str
    validation: str
    save: Callable[[Path], None]
    has_same_files: bool = False

    def __post_init__(self) -> None:
        self._sign = -1 if self.metric.endswith(_LOWER_IS_BETTER) else 1
        self._best = -math.inf
        self.has_restarted = False  # an earlier record was of other rows
        record = self.folder.world.all_gather(self._read_record())[0]
        if not record:
            return
        validation = record.get("validation", self.validation if self.has_same_files else None)
        if record["metric"] == self.metric and validation == self.validation:
            self._best = self._sign * record["value"]
            return
        self.folder.world.say(
            f"note: {BEST}/ was not chosen by this metric on these rows, so its record starts again"
        )
        self.folder.set_aside_best()
        self.has_restarted = True

    def consider(self, step: int, validation: Metrics) -> None:
        """Export the current model to `best/` if its validation metrics are the best so far."""
        value = validation.get(self.metric, math.nan)
        if not self._sign * value > self._best:
            return
        record = {"step": step, "metric": self.metric, "value": value}
        with self.folder.exporting(BEST, step) as target:
            self.save(target)
            with failing_together(self.folder.world):
                if self.folder.writes:
                    (target / RECORD).write_text(json.dumps(record) + "\n")
                    (target / _FINGERPRINT).write_text(self.validation)
        self._best = self._sign * value
        self.folder.world.say(f"kept step {step} in {target}: {self.metric} is {value:.4g}")

    def _read_record(self) -> dict[str, Any] | None:
        try:
            record = json.loads((self.folder.path / BEST / RECORD).read_bytes())
            fingerprint = self.folder.path / BEST / _FINGERPRINT
            if fingerprint.exists():
                record["validation"] = fingerprint.read_text()
            return dict(record, metric=record["metric"], value=float(record["value"]))
        except (OSError, ValueError, KeyError, TypeError):
            return None
