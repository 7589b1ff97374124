"""Several reward functions as one, in verl's forms or TRL's. It runs in a worker process."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

from megarl.tasks.math import compute_score
from megarl.utils.errors import UserError
from megarl.utils.numbers import named_numbers
from megarl.utils.user_code import taking

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")  # as in verl
BATCH_ARGUMENTS = tuple(f"{name}s" for name in ARGUMENTS)
_TRL_LISTS = ("prompts", "completions", "completion_ids")
_TRL_ARGUMENTS = (*_TRL_LISTS, "trainer_state", "log_metric", "log_extra")
_NOT_COLUMNS = ("prompt", "completion", *_TRL_ARGUMENTS)
_UNNAMED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

Sample = dict[str, Any]
Numbers = dict[str, float]


def form_of(function: Any) -> Literal["sample", "batch", "trl"]:
    """Told from its parameters."""
    names = inspect.signature(function).parameters if callable(function) else {}
    if "solution_str" in names:
        return "sample"
    if "solution_strs" in names:
        return "batch"
    return "trl" if any(name in names for name in _TRL_LISTS) else "sample"


@dataclass
class Term:
    """One function of the sum. `name` is that of its metric."""

    name: str
    function: Callable[..., Any]
    weight: float
    keywords: dict[str, Any]  # reward.kwargs

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UserError(f"reward.function: {self.name} is not a function")
        self.form = form_of(self.function)
        parameters = inspect.signature(self.function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind not in _UNNAMED}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.keywords = self._wanted(self.keywords)
        if self.form != "trl":
            arguments = ARGUMENTS if self.form == "sample" else BATCH_ARGUMENTS
            taking("reward.function", self.name, self.function, [*arguments, *self.keywords])

    @property
    def needed_columns(self) -> list[str]:
        required = [name for name, p in self._named.items() if p.default is p.empty]
        given = (*_TRL_ARGUMENTS, *self.keywords)
        return [name for name in required if name not in given and self.form == "trl"]

    async def results(self, samples: list[Sample], logged: list[Numbers]) -> Any:
        """What the function returns for the samples. What it logs goes into `logged`."""
        if self.form == "trl":
            arguments = self._wanted(_as_in_trl(samples, logged))
            return await _awaited(self.function(**arguments | self.keywords))
        if self.form == "batch":
            lists = {f"{name}s": [sample[name] for sample in samples] for name in ARGUMENTS}
            return await _awaited(self.function(**lists, **self.keywords))
        calls = []
        for sample in samples:
            arguments = {name: sample[name] for name in ARGUMENTS}
            if self.function is compute_score:
                arguments["solution_str"] = sample["context"]["own_words"]
            calls.append(self.function(**self.keywords | arguments))
        return await asyncio.gather(*map(_awaited, calls))

    def _wanted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in arguments.items() if self._takes_all or k in self._named}


class WeightedSum:
    """Scores one group. A function's None or NaN leaves it out of that sample's sum, as in TRL."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms
        self.description = {
            "takes_groups": True,
            "takes_context": True,
            "takes_columns": any(term.form == "trl" for term in terms),
            "needed_columns": {column: t.name for t in terms for column in t.needed_columns},
        }

    async def __call__(self, samples: list[Sample]) -> list[Numbers | str] | str:
        """For each sample its numbers, without "score" if nothing applies; or why it has none."""
        replies: list[Numbers] = [{} for _ in samples]
        outcomes = await asyncio.gather(*(term.results(samples, replies) for term in self._terms))
        failures: dict[int, str] = {}
        for term, results in zip(self._terms, outcomes, strict=True):
            if not is_list_of(results, len(samples)):
                return f"{term.name} returned {results!r:.200}, not a list of {len(samples)} scores"
            for index, (result, reply) in enumerate(zip(results, replies, strict=True)):
                if result is None or result != result:
                    continue
                if isinstance(numbers := named_numbers(result), str):
                    failures[index] = f"{term.name}: {numbers}"
                    continue
                score = reply[term.name] = numbers.pop("score")
                reply["score"] = reply.get("score", 0.0) + term.weight * score
                reply |= {f"{term.name}/{k}" if k in reply else k: v for k, v in numbers.items()}
        return [failures.get(index, reply) for index, reply in enumerate(replies)]


def is_list_of(results: Any, count: int) -> bool:
    is_list = hasattr(results, "__len__") and not isinstance(results, str | Mapping)
    return is_list and len(results) == count


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _as_in_trl(samples: list[Sample], logged: list[Numbers]) -> dict[str, Any]:
    """The keywords with which GRPOTrainer calls a reward function."""
    contexts = [sample["context"] for sample in samples]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for numbers, value in zip(logged, values, strict=True):
            if isinstance(value, int | float) and math.isfinite(value) and column != "score":
                numbers[column] = float(value)

    names = [name for name in contexts[0]["columns"] if name not in _NOT_COLUMNS]
    return {str(name): [context["columns"][name] for context in contexts] for name in names} | {
        "prompts": [context["prompt"] for context in contexts],
        "completions": [context["completion"] for context in contexts],
        "completion_ids": [context["completion_ids"] for context in contexts],
        "trainer_state": SimpleNamespace(
            global_step=contexts[0]["step"], max_steps=contexts[0]["steps"]
        ),
        "log_metric": lambda name, value: log_extra(name, [float(value)] * len(samples)),
        "log_extra": log_extra,
    }
