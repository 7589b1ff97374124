"""Adapts the three supported signatures of users' reward functions to `RewardFunction`.

The forms are verl's function of one sample, verl's function of a batch, and TRL's function.
"""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from megarl.rewards.function import JUDGE_URL, Outcome, Outcomes, Requirements
from megarl.rewards.transcript import Problem, Transcript
from megarl.utils.errors import UserError
from megarl.utils.numbers import named_numbers, named_texts
from megarl.utils.user_code import all_of, taking, then
from megarl.workers.process import failure_text

_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_LISTS = ("prompts", "completions", "completion_ids")
_TRL_KEYWORDS = (*_TRL_LISTS, "trainer_state", "log_metric", "log_extra")
_NOT_COLUMNS = ("prompt", "completion", *_TRL_KEYWORDS)
_LONGEST_COLUMN_NAME = 100
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Form(ABC):
    """Adapts a user's reward function, by calling it with the keyword arguments that it expects.

    Args:
        key: the config key that names the function, for messages.
        name: the function's name, for messages and metrics.
        function: the user's function, which may be async.
        keywords: `reward.kwargs`. The function gets those that it takes.

    Attributes:
        may_abstain: None or NaN means that the function does not apply, and is no failure.
    """

    description: Requirements
    may_abstain = False

    def __init__(
        self, key: str, name: str, function: Callable[..., Any], keywords: dict[str, Any]
    ) -> None:
        self.key = key
        self.name = name
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self._named = {each.name: each for each in parameters if each.kind not in _VARIADIC}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.keywords = self._accepted(keywords)
        judge = self._named.get(JUDGE_URL)
        is_named = bool(judge) or (self._takes_any and JUDGE_URL in _quoted_names(function))
        names_judge = is_named and JUDGE_URL not in keywords
        needs_judge = names_judge and judge and judge.default is judge.empty
        self._further_keywords = [*self.keywords, *([JUDGE_URL] if names_judge else [])]
        self.description = replace(
            self._inspect(), names_judge=names_judge, needs_judge=name if needs_judge else None
        )

    @abstractmethod
    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> Outcomes:
        """Call the user's reward function on transcripts of one row, and return their scores."""

    @abstractmethod
    def _inspect(self) -> Requirements:
        """Check a reward function's signature, and return what the function needs from the data."""

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in arguments.items() if self._takes_any or k in self._named}

    def _own_arguments(self, problem: Problem) -> dict[str, Any]:
        """Return what the function gets in any form: its `reward.kwargs`, and the judge's URL."""
        if self.description.names_judge and problem.judge_url:
            return self.keywords | {JUDGE_URL: problem.judge_url}
        return self.keywords

    def _read(self, result: Any) -> Outcome:
        """Convert what a reward function returned for one sample into a score or a failure."""
        if self.may_abstain and _is_abstention(result):
            return Outcome()
        numbers = named_numbers(result)
        if isinstance(numbers, str):
            return Outcome(failure=numbers)
        return Outcome(numbers.pop("score"), numbers, texts=named_texts(result))

    def _read_list(self, results: Any, count: int) -> list[Outcome]:
        """Convert what a reward function returned for `count` samples into a result for each."""
        is_list = hasattr(results, "__len__") and not isinstance(results, str | Mapping)
        if is_list and len(results) == count:
            return [self._read(result) for result in results]
        failure = f"it returned {results!r:.200}, not a list of {count} scores"
        return [Outcome(failure=failure) for _ in range(count)]


class SampleForm(Form):
    """Calls a user's reward function once for each sample, with verl's four keyword arguments."""

    def _inspect(self) -> Requirements:
        taking(self.key, self.name, self.function, [*_VERL_KEYWORDS, *self._further_keywords])
        return Requirements(named_columns=_in_extra_info(self.function))

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> Outcomes:
        outcomes: Outcomes = all_of([self._score(problem, each) for each in transcripts])
        return outcomes

    def _score(self, problem: Problem, transcript: Transcript) -> Any:
        """Score one sample. An exception fails this sample alone, and not its whole group."""

        async def awaited(pending: Any) -> Outcome:
            try:
                return self._read(await pending)
            except Exception:
                return Outcome(failure=failure_text())

        arguments = self._own_arguments(problem) | _verl_arguments(problem, transcript)
        try:
            result = self.function(**arguments)
        except Exception:
            return Outcome(failure=failure_text())
        return awaited(result) if inspect.isawaitable(result) else self._read(result)


class BatchForm(Form):
    """Calls a user's reward function once for each group, with verl's keywords as lists."""

    def _inspect(self) -> Requirements:
        plurals = [f"{keyword}s" for keyword in _VERL_KEYWORDS]
        taking(self.key, self.name, self.function, [*plurals, *self._further_keywords])
        return Requirements(takes_groups=True, named_columns=_in_extra_info(self.function))

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> Outcomes:
        samples = [_verl_arguments(problem, transcript) for transcript in transcripts]
        lists = {f"{name}s": [sample[name] for sample in samples] for name in _VERL_KEYWORDS}
        read = functools.partial(self._read_list, count=len(transcripts))
        outcomes: Outcomes = then(self.function(**self._own_arguments(problem) | lists), read)
        return outcomes


class TrlForm(Form):
    """Calls a user's reward function once for each group, as TRL's GRPOTrainer calls it."""

    may_abstain = True

    def _inspect(self) -> Requirements:
        given = (*_TRL_KEYWORDS, *self._further_keywords)
        columns = [each for name, each in self._named.items() if name not in given]
        required = [each.name for each in columns if each.default is each.empty]
        named = {each.name for each in columns}
        if self._takes_any:
            named |= _quoted_names(self.function)
        return Requirements(
            takes_groups=True,
            passes_columns=True,
            named_columns=frozenset(named),
            required_columns=tuple((column, self.name) for column in required),
        )

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> Outcomes:
        logged = [Outcome() for _ in transcripts]

        def read(results: Any) -> list[Outcome]:
            outcomes = self._read_list(results, len(transcripts))
            for outcome, extra in zip(outcomes, logged, strict=True):
                outcome.extras = extra.extras | outcome.extras
                outcome.texts = extra.texts | outcome.texts
            return outcomes

        arguments = self._accepted(_trl_arguments(problem, transcripts, logged))
        outcomes: Outcomes = then(self.function(**arguments | self._own_arguments(problem)), read)
        return outcomes


def adapt(key: str, name: str, function: Any, keywords: dict[str, Any]) -> Form:
    """Wrap a user's reward function in verl's or TRL's calling convention, by its signature."""
    if not callable(function):
        raise UserError(f"{key}: {name} is not a function")
    parameters = inspect.signature(function).parameters
    if "solution_str" in parameters:
        return SampleForm(key, name, function, keywords)
    if "solution_strs" in parameters:
        return BatchForm(key, name, function, keywords)
    if any(keyword in parameters for keyword in _TRL_LISTS):
        return TrlForm(key, name, function, keywords)
    return SampleForm(key, name, function, keywords)


def _in_extra_info(function: Any) -> frozenset[str]:
    """Return the entries of `extra_info` that a function's code may read, as dotted names."""
    return frozenset(f"extra_info.{name}" for name in _quoted_names(function))


def _quoted_names(function: Any) -> set[str]:
    """Return the short texts in a function's code, such as "context" in `kwargs["context"]`."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if not hasattr(function, "__code__"):
        function = type(function).__call__
    names = set()
    pending = [getattr(function, "__code__", None)]
    while pending:
        item = pending.pop()
        if isinstance(item, str) and len(item) <= _LONGEST_COLUMN_NAME:
            names.add(item)
        elif isinstance(item, tuple | frozenset):
            pending += item
        elif inspect.iscode(item):
            pending += item.co_consts
    return names


def _is_abstention(result: Any) -> bool:
    """Tell whether a result is None or NaN, be that NaN a float, a NumPy scalar or a tensor."""
    try:
        return result is None or (not isinstance(result, str) and math.isnan(result))
    except (TypeError, ValueError, OverflowError):
        return False


def _verl_arguments(problem: Problem, transcript: Transcript) -> dict[str, Any]:
    return {
        "data_source": problem.data_source,
        "solution_str": transcript.text,
        "ground_truth": problem.ground_truth,
        "extra_info": problem.extra_info,
    }


def _trl_arguments(
    problem: Problem, transcripts: list[Transcript], logged: list[Outcome]
) -> dict[str, Any]:
    """Build the keyword arguments that TRL's GRPOTrainer passes to a reward function.

    The numbers and texts that the function logs go to `logged`.
    """

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for outcome, value in zip(logged, values, strict=True):
            outcome.texts |= named_texts({column: value})
            if isinstance(value, int | float) and math.isfinite(value) and column != "score":
                outcome.extras[column] = float(value)

    def log_metric(name: str, value: float) -> None:
        log_extra(name, [float(value)] * len(transcripts))

    prompts = [problem.prompt if each.is_rows_prompt else each.prompt for each in transcripts]
    # As in TRL, a completion has the form of its prompt: a text, or messages.
    completions = [
        each.text if isinstance(prompt, str) else each.completion
        for each, prompt in zip(transcripts, prompts, strict=True)
    ]
    columns = {
        str(name): [value] * len(transcripts)
        for name, value in problem.columns.items()
        if name not in _NOT_COLUMNS
    }
    return columns | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [each.completion_ids for each in transcripts],
        "trainer_state": SimpleNamespace(global_step=transcripts[0].step, max_steps=problem.steps),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }
