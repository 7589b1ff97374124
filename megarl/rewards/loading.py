"""A worker process loads the reward that the config names, as one `RewardFunction`."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarl.compat import libraries, noise
from megarl.rewards.forms import Form, TrlForm, adapt
from megarl.rewards.function import RewardFunction
from megarl.rewards.sums import Term, WeightedSum
from megarl.utils.errors import UserError
from megarl.utils.user_code import Reference, load_object

# The rewards that a config names without a file. Each class takes its `options` as keywords, and
# has as `function` the public function that a script may pass in place of the name.
BUILT_IN = {"math": "megarl.tasks.math.reward:MathReward"}
_RESERVED_NAMES = ("score", "failures")


@dataclass
class Source:
    """Holds the value of `reward.function` or `reward.val_function`, with its settings.

    Attributes:
        key: the config key, for messages.
        functions: a built-in's name, FILE.py:NAME, a list of these, or a pickled function or list.
        weights: one for each function, or none at all.
        keywords: `reward.kwargs`.
        options: the settings of the built-in rewards.
    """

    key: str
    functions: Reference | list[str]
    weights: Sequence[float] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def load_functions(source: Source, other: Source | None = None) -> RewardFunction:
    """Import the reward functions that a config key names, and combine them into one.

    Args:
        source: the functions to load.
        other: the task's other reward, of training or of validation. It shares `reward.kwargs`, so
            a keyword is refused only if neither takes it.
    """
    entries, is_list = _entries(source)
    terms = _terms(source, entries)
    unused = _unused_keywords(source.keywords, terms)
    if unused and other:
        unused = _unused_keywords(unused, _terms(other, _entries(other)[0]))
    if unused:
        section = source.key.rpartition(".")[0]
        raise UserError(f"{section}.kwargs.{unused[0]}: no function of {source.key} takes it")
    if not (is_list or source.weights or isinstance(terms[0].function, TrlForm)):
        return terms[0].function
    for term in terms:
        if isinstance(term.function, Form):
            term.function.may_abstain = True
    return WeightedSum(terms)


def load_model(
    key: str, path: str, label: str | None, device: str, gives_logit: bool
) -> RewardFunction:
    """Load a Hugging Face sequence classifier as the reward."""
    libraries.configure_libraries()
    with noise.quiet():
        from megarl.rewards.classifier import Classifier

        return Classifier(key, path, label, device, gives_logit)


def _entries(source: Source) -> tuple[list[Any], bool]:
    """Return the configured reward functions or their names, and whether they came as a list."""
    functions: Any = source.functions
    if isinstance(functions, list):
        return functions, True
    if functions in BUILT_IN:
        return [functions], False
    found = load_object(source.key, functions)
    if isinstance(found, list | tuple):
        return list(found), True
    return [functions if isinstance(functions, str) else found], False


def _terms(source: Source, entries: list[Any]) -> list[Term]:
    weights = source.weights or [1.0] * len(entries)
    if not entries:
        raise UserError(f"{source.key} is an empty list. Name a function, or drop the key.")
    if len(weights) != len(entries):
        section = source.key.rpartition(".")[0]
        raise UserError(
            f"{section}.weights has {len(weights)} entries, but {source.key} has {len(entries)}"
        )
    terms: list[Term] = []
    for entry, weight in zip(entries, weights, strict=True):
        name = _name_of(entry)
        if name in (*_RESERVED_NAMES, *(term.name for term in terms)):
            name += f"_{len(terms) + 1}"
        terms.append(Term(name, _load(source, name, entry), weight))
    return terms


def _name_of(entry: str | Callable[..., Any]) -> str:
    if isinstance(entry, str):
        return entry.rpartition(":")[2]
    function = getattr(entry, "func", entry)  # of a functools.partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _load(source: Source, name: str, entry: Any) -> RewardFunction:
    built_ins: dict[str, Any] = {k: pkgutil.resolve_name(path) for k, path in BUILT_IN.items()}
    function = entry
    if isinstance(entry, str):
        is_built_in = entry in built_ins
        function = built_ins[entry].function if is_built_in else load_object(source.key, entry)
    for built_in in built_ins.values():
        if function is built_in.function:
            reward: RewardFunction = built_in(**source.options)
            return reward
    return adapt(source.key, name, function, source.keywords)


def _unused_keywords(keywords: Sequence[str] | dict[str, Any], terms: list[Term]) -> list[str]:
    forms = [term.function for term in terms if isinstance(term.function, Form)]
    return [name for name in keywords if not any(name in form.keywords for form in forms)]
