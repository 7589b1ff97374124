"""Translates verl's keys into megarl's, by the tables in keys.py and ignored.py and by rules/."""

import difflib
from collections.abc import Callable
from fnmatch import fnmatchcase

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
    SAME_IN_BOTH,
    SPELLINGS,
)
from megarl.verl.reading import Settings, VerlKeys
from megarl.verl.rules import RULES

# These are verl's alone, so no key of megarl's is suggested for an unknown one in them.
SECTIONS = (
    *("actor_rollout_ref.", "reward_model.", "custom_reward_function.", "distillation."),
    *("algorithm.rollout_correction.", "algorithm.filter_groups.", "algorithm.kl_ctrl."),
    *("critic.model.", "critic.optim.", "data.custom_cls.", "reward.reward_", "reward.custom_"),
)
HYDRA_FLAGS = ("--config-path", "--config-name")
# The tables know the defaults of these files of verl's. Any other may hold settings of the user's.
_STOCK_CONFIGS = ("ppo_trainer", "ppo_megatron_trainer", "dapo_trainer", "dapo_megatron_trainer")
_REASONS = {pattern: reason for reason, patterns in IGNORED.items() for pattern in patterns}
# The first that matches counts.
_PATTERNS = [*RENAMED, *COUNTS, *CHOICES, *JOINT, *ONLY, *_REASONS, *(f"{p}*" for p in PASSED_ON)]


def _canonical(key: str) -> str:
    """Return a verl config key in its canonical spelling, which the translation tables use."""
    for other, spelling in SPELLINGS.items():
        if key.startswith(other):
            return spelling + key.removeprefix(other)
    return key


def _entry(key: str) -> str | None:
    """Return the pattern in the translation tables that a verl config key matches, or None."""
    key = _canonical(key)
    if key.startswith(("actor.", "rollout.", "model.", "reward.")):
        return None  # a misspelled key of megarl's
    return next((pattern for pattern in _PATTERNS if fnmatchcase(key, pattern)), None)


def knows(key: str) -> bool:
    """Tell whether megarl's translation tables cover a verl config key."""
    return _entry(key) is not None


def renamed(key: str) -> str:
    """Return megarl's name for a key of verl's that differs only in name. Any other is kept."""
    return RENAMED.get(_canonical(key), key)


def is_section(key: str) -> bool:
    """Tell whether a dotted name is a section of verl's config, for which Hydra accepts a dict."""
    start = _canonical(f"{key}.")
    return start.startswith(SECTIONS) or any(pattern.startswith(start) for pattern in _PATTERNS)


def unknown(named: str, key: str) -> str:
    """Return the error for an unknown key inside one of verl's config sections."""
    close = difflib.get_close_matches(key, [p for p in _PATTERNS if "*" not in p], n=1, cutoff=0.97)
    hint = f"Did you mean {close[0]}?" if close else "Remove it if it does not. See docs/verl.md."
    return f"verl's key {named} is not supported, and may change the result. {hint}"


def check_hydra_flag(flag: str, value: str) -> None:
    """Refuse a Hydra config file that is not one of verl's own, since it would be left unread."""
    if flag == "--config-name" and value.removesuffix(".yaml") not in _STOCK_CONFIGS:
        raise UserError(
            f"--config-name {value}: Hydra's files are not read, and this one may change the "
            "result. Pass it as --config FILE, without its `defaults` list."
        )


def translate(
    from_file: Settings,
    arguments: Settings,
    is_own: Callable[[str], bool],
    advantage_of: Callable[[str | None], str],
    note: Callable[[str], None],
    mistakes: list[str],
) -> Settings:
    """Translate a file's and a command line's verl keys into megarl's. A later setting wins.

    An argument in megarl's spelling also wins over a rule that joins several of verl's keys.

    Args:
        is_own: tells whether a key is spelled as one of megarl's.
        advantage_of: returns the advantage that a value of `algorithm.name`, or None, selects.
        note: gets a remark on each ignored key, and on the defaults of verl's that apply.
        mistakes: gets each refusal.
    """
    given = {key: value for key, value in from_file.items() if key not in arguments} | arguments
    written = {_canonical(key): key for key in given if not is_own(key)}
    is_recipe = any(is_own(key) and key not in SAME_IN_BOTH for key in from_file)
    is_job = MODEL + "path" in (from_file if is_recipe else given)
    advantage = advantage_of(given.get("algorithm.name"))
    if is_job and "algorithm.name" not in given:
        advantage = DEFAULTS["algorithm.advantage"]
    verl = VerlKeys({key: given[name] for key, name in written.items()}, written, is_job, advantage)
    verl.unread = [key for key in verl.values if _entry(key) in JOINT]

    result = _translated_one_by_one(verl, given, is_own)
    for rule in RULES:
        with verl.collecting():
            settings = rule(verl, result)
            result |= {key: value for key, value in settings.items() if key not in arguments}
    if not verl.refusals:
        for key in verl.unread:
            verl.ignore(key, "the keys that go with it leave it without effect")
    for reason, keys in verl.ignored.items():
        note(f"ignored {', '.join(keys)}: {reason}")
    mistakes += verl.refusals

    defaults = _defaults(verl, result) if is_job else {}
    if defaults:
        shown = ", ".join(f"{key}={value}" for key, value in defaults.items())
        note(f"with {MODEL}path, verl's defaults apply: {shown}")
    return defaults | result


def _translated_one_by_one(
    verl: VerlKeys, given: Settings, is_own: Callable[[str], bool]
) -> Settings:
    """Return the keys given in megarl's spelling, plus the verl keys that translate one to one."""
    result: Settings = {}
    set_by: dict[str, str] = {}  # the key of verl's that last gave each setting its value
    for written, value in given.items():
        key = _canonical(written)
        if is_own(written):
            result[written] = value
        elif key not in verl.values:  # null, which also unsets what a recipe has set
            result.pop(RENAMED.get(key, ""), None)
        else:
            with verl.collecting():
                for own, translated in _translated_alone(verl, key).items():
                    if own in set_by and result.get(own, translated) != translated:
                        verl.ignore(set_by[own], f"the later {written} sets {own} too")
                    result[own] = translated
                    set_by[own] = key
    return result


def _translated_alone(verl: VerlKeys, key: str) -> Settings:
    entry = _entry(key) or ""
    value = verl.values[key]
    if entry in RENAMED:
        return {RENAMED[entry]: value}
    if entry in COUNTS:
        return {COUNTS[entry]: max(verl.get(key, 0), 0)}
    if entry in CHOICES:
        return verl.choose(key, CHOICES[entry])
    if entry in JOINT:
        return {}
    if entry in ONLY:
        if value not in ONLY[entry]:
            hint = INSTEAD.get(entry, "")
            raise UserError(f"{verl.unsupported(key, ONLY[entry] or ['null'])} {hint}".strip())
        return {}
    if entry in _REASONS:
        verl.ignore(key, _REASONS[entry])
        return {}
    start = entry.removesuffix("*")
    return {PASSED_ON[start] + key.removeprefix(start): value}


def _defaults(verl: VerlKeys, settings: Settings) -> Settings:
    """Return verl's default for each setting that a job leaves out and where megarl's differs."""
    defaults: Settings = dict(DEFAULTS)
    if "algorithm.name" in settings:
        del defaults["algorithm.advantage"]
    if "trainer.steps" in settings:
        del defaults["trainer.epochs"]
    if "rollout.tensor_parallel" not in settings:
        defaults |= {"rollout.tensor_parallel": 2, "rollout.tensor_parallel_optional": True}
    if "model.vision.train" not in settings:
        defaults |= {"model.vision.train": True, "model.vision.optional": True}
    if "reward.function" not in settings and "reward.model" not in settings:
        defaults["reward.verl_scores"] = True
    if settings.get("algorithm.advantage", verl.default_advantage) == "gae":
        defaults |= CRITIC_DEFAULTS
    batch = (defaults | settings)["data.batch_size"]
    if isinstance(batch, int) and batch > DEFAULT_MINI_BATCH:
        defaults["actor.mini_batch_size"] = DEFAULT_MINI_BATCH
    return {key: value for key, value in defaults.items() if key not in settings}
