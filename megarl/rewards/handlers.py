"""The reward's side inside a worker process: loads the function or model, and checks its scores."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from megarl.compat import libraries, noise
from megarl.rewards.math import compute_score
from megarl.utils.user_code import Reference, call, load_function, load_object
from megarl.utils.worker_process import Handler

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")  # as in verl
BATCH_ARGUMENTS = tuple(f"{name}s" for name in ARGUMENTS)


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _numbers(result: Any) -> dict[str, float] | str:
    named = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(k): n for k, v in named.items() if (n := _as_number(v)) is not None}
    if "score" not in numbers:
        return f"it returned {result!r:.200}, not a finite number or a dict with one under 'score'"
    return numbers


class _BatchReward:
    """Calls a function that takes lists, with the samples of one group."""

    takes_groups = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, samples: list[dict[str, Any]]) -> list[dict[str, float] | str] | str:
        lists = {f"{name}s": [sample[name] for sample in samples] for name in ARGUMENTS}
        results = call(self.function, **lists)
        is_list = hasattr(results, "__len__") and not isinstance(results, str | Mapping)
        if not is_list or len(results) != len(samples):
            return f"it returned {results!r:.200}, not a list of {len(samples)} scores"
        return list(map(_numbers, results))


def for_function(reference: Reference, keywords: dict[str, Any]) -> Handler:
    function: Callable[..., Any] = compute_score
    if reference != "math":
        found = load_object("reward.function", reference)
        parameters = list(inspect.signature(found).parameters) if callable(found) else []
        takes_lists = "solution_strs" in parameters and "solution_str" not in parameters
        arguments = BATCH_ARGUMENTS if takes_lists else ARGUMENTS
        function = load_function("reward.function", reference, [*arguments, *keywords])
        if takes_lists:
            return _BatchReward(functools.partial(function, **keywords))
    return lambda messages=None, **arguments: _numbers(call(function, **keywords | arguments))


def for_model(path: str, label: str | None, device: str) -> Handler:
    libraries.configure_libraries()
    with noise.quiet():
        from megarl.rewards.classifier import Classifier

        classifier = Classifier(path, label, device)
    return lambda messages, **_: _numbers(classifier.score(messages))
