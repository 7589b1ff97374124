"""Checks and holds what a training loop adds to a step: its metrics, and its own state."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

import pydantic

from megarl.types import Metrics
from megarl.utils.errors import UserError

_STATE = pydantic.TypeAdapter(dict[str, pydantic.JsonValue])


class StepLog:
    """Collects the numbers that `Run.log` is given during one step."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = {}

    def add(self, metrics: Mapping[str, Any]) -> None:
        """Record metrics by name. Each is a Python or NumPy number, or a one-element tensor."""
        if not isinstance(metrics, Mapping):
            raise UserError(f"run.log takes a dict of numbers, not {metrics!r:.60}")
        for name, given in metrics.items():
            if not isinstance(name, str) or name == "step":
                raise UserError(f"run.log: {name!r} cannot be a metric's name")
            is_single = hasattr(given, "shape") and math.prod(given.shape) == 1
            value = given.item() if is_single else given
            if not isinstance(value, int | float):
                raise UserError(f"run.log: {name} must be one number, not {given!r:.60}")
            self._values.setdefault(name, []).append(
                int(value) if isinstance(value, bool) else value
            )

    def take(self) -> Metrics:
        """Return the mean of each metric that has been logged since the last call."""
        means = {
            name: values[0] if len(values) == 1 else statistics.fmean(values)
            for name, values in self._values.items()
        }
        self._values = {}
        return means


def check_state(state: Any) -> None:
    """Refuse a `Run.state` that would not come back from a checkpoint as it is."""
    try:
        _STATE.validate_python(state, strict=True)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = f"run.state[{problem['loc'][0]!r}]" if problem["loc"] else "run.state"
        raise UserError(
            f"{place} holds {problem['input']!r:.60}, which a checkpoint cannot keep. Use text, "
            "numbers, lists, and dicts whose keys are text."
        ) from None
