"""The reward's side inside a worker process: loads the function or model, and checks its scores."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from megarl.compat import libraries, noise
from megarl.rewards.weighted import (
    ARGUMENTS,
    BATCH_ARGUMENTS,
    Term,
    WeightedSum,
    form_of,
    is_list_of,
)
from megarl.tasks.math import compute_score, verl_rules
from megarl.utils.errors import UserError
from megarl.utils.numbers import named_numbers
from megarl.utils.user_code import Reference, load_object, taking, then
from megarl.workers.process import Handler

_KEY = "reward.function"


class _BatchReward:
    """Calls a function that takes lists, with the samples of one group."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.description = function, {"takes_groups": True}

    def __call__(self, samples: list[dict[str, Any]]) -> Any:
        def checked(results: Any) -> list[dict[str, float] | str] | str:
            if not is_list_of(results, len(samples)):
                return f"it returned {results!r:.200}, not a list of {len(samples)} scores"
            return list(map(named_numbers, results))

        lists = {f"{name}s": [sample[name] for sample in samples] for name in ARGUMENTS}
        return then(self.function(**lists), checked)


def for_function(
    reference: Reference | list[str],
    keywords: dict[str, Any],
    weights: Sequence[float] = (),
    verl_scores: bool = False,
) -> Handler:
    function: Callable[..., Any] = verl_rules.compute_score if verl_scores else compute_score
    if reference != "math":
        found = reference if isinstance(reference, list) else load_object(_KEY, reference)
        if isinstance(found, list | tuple):
            return _weighted_sum(found, weights, keywords)
        if weights or form_of(found) == "trl":
            return _weighted_sum(
                [reference if isinstance(reference, str) else found], weights, keywords
            )
        takes_lists = form_of(found) == "batch"
        arguments = BATCH_ARGUMENTS if takes_lists else ARGUMENTS
        name = reference if isinstance(reference, str) else "the function"
        function = taking(_KEY, name, found, [*arguments, *keywords])
        if takes_lists:
            return _BatchReward(functools.partial(function, **keywords))
    return lambda messages=None, **arguments: then(function(**keywords | arguments), named_numbers)


def _weighted_sum(
    entries: Sequence[Any], weights: Sequence[float], keywords: dict[str, Any]
) -> Handler:
    """An entry is a function, FILE.py:NAME or "math". Each gets those `keywords` that it takes."""
    terms: list[Term] = []
    for entry, weight in zip(entries, weights or [1.0] * len(entries), strict=True):
        if isinstance(entry, str):
            function = compute_score if entry == "math" else load_object(_KEY, entry)
            name = entry.rpartition(":")[2]
        else:
            function, inner = entry, getattr(entry, "func", entry)  # of a functools.partial
            name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        if name in ("score", "failures", *(term.name for term in terms)):
            name += f"_{len(terms) + 1}"
        terms.append(Term(name, function, weight, keywords))
    if unused := [key for key in keywords if not any(key in term.keywords for term in terms)]:
        raise UserError(f"reward.kwargs.{unused[0]}: no function of reward.function takes it")
    return WeightedSum(terms)


def for_model(path: str, label: str | None, device: str) -> Handler:
    libraries.configure_libraries()
    with noise.quiet():
        from megarl.rewards.classifier import Classifier

        classifier = Classifier("reward.model", path, label, device)
    return lambda messages, **_: (lambda o: o.failure or {"score": o.score})(
        classifier._score(messages)
    )
