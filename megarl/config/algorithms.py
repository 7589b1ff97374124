"""Holds the registry of algorithms, and the values that keys under `algorithm` may take."""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.algorithms.base import Algorithm

# Each is registered under the names of its presets. They are given as text, and imported on first
# use, since the algorithms themselves import the config.
BUILT_IN_ALGORITHMS = (
    "megarl.algorithms.policy_gradient:PolicyGradient",
    "megarl.algorithms.sft:SupervisedFineTuning",
    "megarl.algorithms.dpo:DirectPreferenceOptimization",
    "megarl.algorithms.distillation:Distillation",
)

AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum-norm",
)

GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "reinforce_pp_baseline")
TOKEN_ADVANTAGES = ("reinforce_pp", "gae")
LOSSES = ("clipped", "gspo", "cispo", "reinforce")
IMPORTANCE_WEIGHTS = ("token", "sequence", "token_mask", "sequence_mask")
KL_ESTIMATORS = ("k1", "k2", "k3", "abs", "k1+", "k3+")
REJECTION_RULES = tuple(
    f"{level}_{estimator}"
    for level in ("token", "seq_sum", "seq_mean", "seq_max")
    for estimator in ("k1", "k2", "k3")
)


@functools.cache
def algorithms() -> "dict[str, type[Algorithm]]":
    """Return the registry, which maps each value of `algorithm.name` to its algorithm's class."""
    classes = [pkgutil.resolve_name(reference) for reference in BUILT_IN_ALGORITHMS]
    return {name: algorithm for algorithm in classes for name in algorithm.presets}


def register_algorithm(name: str, algorithm: "type[Algorithm]") -> None:
    """Make `algorithm.name=NAME` select a subclass of `megarl.Algorithm`.

    Call it on every rank, before `load_config`.
    """
    base = pkgutil.resolve_name("megarl.algorithms.base:Algorithm")
    if not (isinstance(algorithm, type) and issubclass(algorithm, base)):
        raise UserError(f"an algorithm must be a subclass of megarl.Algorithm, not {algorithm!r}")
    if algorithm.__abstractmethods__:
        missing = ", ".join(sorted(algorithm.__abstractmethods__))
        raise UserError(f"the algorithm {algorithm.__name__} must define {missing}")
    taken = algorithms().get(name)
    if taken and f"{taken.__module__}:{taken.__name__}" in BUILT_IN_ALGORITHMS:
        raise UserError(f"{name} is a built-in algorithm. Register yours under another name.")
    algorithms()[name] = algorithm


def find_algorithm(name: str) -> "type[Algorithm]":
    """Return the class of the algorithm that a value of `algorithm.name` selects."""
    if name not in algorithms():
        raise UserError(f"algorithm.name must be one of {', '.join(algorithms())}, not {name!r}")
    return algorithms()[name]


def preset(name: str) -> dict[str, Any]:
    """Return the defaults that a value of `algorithm.name` gives other keys of its section."""
    return find_algorithm(name).presets.get(name, {})
