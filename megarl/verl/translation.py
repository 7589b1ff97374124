"""Translates verl's keys into megarl's, by verl_keys.py, verl_ignored.py and verl_rules.py."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from megarl.utils.errors import UserError
from megarl.verl.ignored import IGNORED
from megarl.verl.keys import (
    CHOICES,
    COUNTS,
    CRITIC_DEFAULTS,
    DEFAULT_MINI_BATCH,
    DEFAULTS,
    INSTEAD,
    JOINT,
    MODEL,
    ONLY,
    PASSED_ON,
    RENAMED,
    SPELLINGS,
)
from megarl.verl.reading import Settings, Theirs
from megarl.verl.rules import RULES

# These are verl's alone, so no key of megarl's is suggested for an unknown one in them.
SECTIONS = (
    *("actor_rollout_ref.", "reward_model.", "custom_reward_function.", "distillation."),
    *("algorithm.rollout_correction.", "algorithm.filter_groups.", "algorithm.kl_ctrl."),
    *("critic.model.", "critic.optim.", "data.custom_cls.", "reward.reward_", "reward.custom_"),
)
HYDRA_FLAGS = ("--config-path", "--config-name")
_REASONS = {pattern: reason for reason, patterns in IGNORED.items() for pattern in patterns}
# The first that matches counts.
_PATTERNS = [*RENAMED, *COUNTS, *CHOICES, *JOINT, *ONLY, *_REASONS, *(f"{p}*" for p in PASSED_ON)]


def _canonical(key: str) -> str:
    other = next(filter(key.startswith, SPELLINGS), None)
    return SPELLINGS[other] + key.removeprefix(other) if other else key


def _entry(key: str) -> str | None:
    if (key := _canonical(key)).startswith(("actor.", "rollout.", "model.", "reward.")):
        return None  # a typo in a megarl key
    return next((pattern for pattern in _PATTERNS if fnmatchcase(key, pattern)), None)


def knows(key: str) -> bool:
    return _entry(key) is not None


def is_section(key: str) -> bool:
    """Whether keys of verl's lie under this one, which Hydra lets a dict set together."""
    start = _canonical(f"{key}.")
    return start.startswith(SECTIONS) or any(pattern.startswith(start) for pattern in _PATTERNS)


def unknown(named: str, key: str) -> str:
    close = difflib.get_close_matches(key, [p for p in _PATTERNS if "*" not in p], n=1, cutoff=0.97)
    hint = f"Did you mean {close[0]}?" if close else "Remove it if it does not. See docs/verl.md."
    return f"verl's key {named} is not supported, and may change the result. {hint}"


def translate(
    given: Settings,
    ours: Sequence[str],
    arguments: Settings,
    note: Callable[[str], None],
    mistakes: list[str],
) -> Settings:
    """Turn verl's keys into megarl's. Where two keys name one setting, the later wins.

    A megarl key on the command line also wins over a rule that joins several of verl's. Every
    refusal is added to `mistakes`.
    """
    written = {_canonical(key): key for key in given if key not in ours}
    theirs = Theirs({key: given[name] for key, name in written.items()}, written)
    theirs.unread = [key for key in theirs.values if _entry(key) in JOINT]
    theirs.is_job = MODEL + "path" in given
    result: Settings = {}
    for key, value in given.items():
        if key in ours:
            result[key] = value
        elif value is not None:
            with theirs.collecting():
                result |= _alone(theirs, _canonical(key))
    for rule in RULES:
        with theirs.collecting():
            settings = rule(theirs, result)
            result |= {key: value for key, value in settings.items() if key not in arguments}
    for key in theirs.unread if not theirs.refusals else ():
        theirs.ignore(key, "the keys that go with it leave it without effect")
    for reason, keys in theirs.ignored.items():
        note(f"ignored {', '.join(keys)}: {reason}")
    mistakes += theirs.refusals
    return dict(_defaults(result)) | result if theirs.is_job else result


def _alone(theirs: Theirs, key: str) -> Settings:
    entry, value = _entry(key) or "", theirs.values[key]
    if entry in RENAMED:
        return {RENAMED[entry]: value}
    if entry in COUNTS:
        return {COUNTS[entry]: max(theirs.get(key, 0), 0)}
    if entry in CHOICES:
        return theirs.choose(key, CHOICES[entry], None)
    if entry in JOINT:
        return {}
    if entry in ONLY:
        if value not in ONLY[entry]:
            hint = INSTEAD.get(entry, "")
            raise UserError(f"{theirs.refuse(key, ONLY[entry] or ['null'])} {hint}".strip())
        return {}
    if entry in _REASONS:
        theirs.ignore(key, _REASONS[entry])
        return {}
    start = entry.removesuffix("*")
    return {PASSED_ON[start] + key.removeprefix(start): value}


def _defaults(settings: Settings) -> Iterator[tuple[str, Any]]:
    """What a verl job relies on where it says nothing."""
    overruled = {"algorithm.advantage": "algorithm.name", "trainer.epochs": "trainer.steps"}
    yield from ((k, v) for k, v in DEFAULTS.items() if overruled.get(k) not in settings)
    if "rollout.tensor_parallel" not in settings:
        yield from {"rollout.tensor_parallel": 2, "rollout.tensor_parallel_optional": True}.items()
    if "model.vision.train" not in settings:
        yield from {"model.vision.train": True, "model.vision.optional": True}.items()
    if not {"reward.function", "reward.model"} & settings.keys():
        yield "reward.verl_scores", True
    if settings.get("algorithm.advantage", settings.get("algorithm.name", "gae")) in ("gae", "ppo"):
        yield from CRITIC_DEFAULTS.items()
    batch = (DEFAULTS | settings)["data.batch_size"]
    if isinstance(batch, int) and batch > DEFAULT_MINI_BATCH:
        yield "actor.mini_batch_size", DEFAULT_MINI_BATCH
