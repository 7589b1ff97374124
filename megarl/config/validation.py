"""Checks each key's name, type and range, whether it came from a file, an argument or a script."""

import copy
import dataclasses
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from megarl.config.algorithms import find_algorithm
from megarl.config.keys import FIELDS, TASK_WEIGHT, assign, find_key, mapping_of, split_task_key
from megarl.config.schema import Config, TaskConfig
from megarl.config.stored import all_settings, remember_secrets
from megarl.config.tasks import task_settings, task_weights
from megarl.utils.errors import UserError
from megarl.utils.secrets import HIDDEN, hide_secrets, masked
from megarl.verl import translation as verl
from megarl.verl.keys import RENAMED


@contextmanager
def collected(mistakes: list[str]) -> Iterator[None]:
    """This context manager catches a UserError into `mistakes`, to report all at once."""
    try:
        yield
    except UserError as error:
        mistakes.append(str(error))


def refuse(mistakes: Sequence[str]) -> None:
    """Raise one UserError that lists all mistakes found in the config, if there are any."""
    if mistakes:
        raise UserError(hide_secrets("\n".join(dict.fromkeys(mistakes))))


def validated(config: Config, mistakes: Sequence[str] = ()) -> Config:
    """Return a copy of a config in which each value has its key's type, or raise a UserError.

    Args:
        mistakes: those that were found while loading, which the error names too.
    """
    if not isinstance(config, Config):
        raise UserError(
            f"expected a config from megarl.load_config, not {masked(repr(config)):.60}"
        )
    config = copy.deepcopy(config)
    found = list(mistakes)
    for key, value in list(_assigned(config, "")):
        with collected(found):
            if key not in FIELDS:
                require_known(key)
                raise UserError(f"{key} cannot be assigned. Pass it to load_config.")
            assign(config, key, FIELDS[key].converted(key, value))
    config.tasks = _validated_tasks(config, found)
    if isinstance(config.algorithm.name, str):
        with collected(found):
            find_algorithm(config.algorithm.name)
    if not found:
        with collected(found):
            task_weights(config)
        found += _missing_secrets(config)
        remember_secrets(config)
    refuse(found)
    return config


def _assigned(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in vars(section).items():
        if dataclasses.is_dataclass(value):
            yield from _assigned(value, f"{prefix}{name}.")
        elif prefix + name not in ("tasks", "env_references"):
            yield prefix + name, value


def _validated_tasks(config: Config, mistakes: list[str]) -> dict[str, TaskConfig]:
    if not isinstance(config.tasks, Mapping):
        mistakes.append("tasks must map each task's name to its keys, as in tasks.math.weight=3")
        return {}
    tasks = {}
    for name in config.tasks:
        with collected(mistakes):
            check_task_name(name)
            tasks[str(name)] = _validated_task(name, task_settings(config, name), mistakes)
    return tasks


def _validated_task(name: str, settings: dict[str, Any], mistakes: list[str]) -> TaskConfig:
    task = TaskConfig()
    for inner, value in settings.items():
        key = f"tasks.{name}.{inner}"
        with collected(mistakes):
            require_known(key)
            if inner == "weight":
                task.weight = TASK_WEIGHT.converted(key, value)
            elif inner == "reward.function" and value is None:
                task.reward.function = None  # the task takes none of the run's functions
            elif inner in FIELDS:
                section, attribute = inner.split(".")
                setattr(getattr(task, section), attribute, FIELDS[inner].converted(key, value))
            else:
                raise UserError(f"{key} cannot be assigned. Assign a dict to {mapping_of(key)}.")
    return task


def _missing_secrets(config: Config) -> list[str]:
    """Name each secret that a stored config lacks, so that no run starts with a placeholder."""
    names: list[str] = []
    for key, value in all_settings(config).items():
        names += _holders_of_placeholder(key, value)
    return [
        f"{name} holds a secret, which megarl does not store. Give it again as {name}=..., best "
        "with ${oc.env:VARIABLE} for the secret: such a reference is stored."
        for name in names
    ]


def _holders_of_placeholder(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _holders_of_placeholder(f"{key}.{name}", item)
    elif HIDDEN in str(value):
        yield key


def check_task_name(name: Any) -> None:
    """Refuse a task's name that could not stand in a metric's name or in a dotted key."""
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise UserError(f"tasks: a task's name must be text, not {name!r}. Put it in quotes.")
    if not re.fullmatch(r"\w[\w-]*", str(name)):
        raise UserError(
            f"tasks.{name}: a task's name is part of its metrics' names, so it may hold only "
            "letters, digits, _ and -."
        )


def is_own_key(key: str) -> bool:
    """Tell whether a dotted name is spelled as megarl's keys are, and not as one of verl's."""
    return key.partition(".")[0] == "tasks" or key in FIELDS or mapping_of(key) is not None


def keys_under(section: str) -> list[str]:
    return [key for key in FIELDS if key.startswith(f"{section}.")]


def require_known(key: str, where: str = "") -> None:
    """Raise a UserError with a hint unless `key` is one of megarl's or of verl's.

    Args:
        where: follows the key in the message, as in " in run.yaml".
    """
    task, inner = split_task_key(key)
    if task is not None:
        _require_task_key(task, inner, where)
    elif not is_own_key(key) and not verl.knows(key):
        if key.startswith(verl.SECTIONS):
            raise UserError(verl.unknown(key + where, key))
        _refuse_unknown("", key, where, list(FIELDS))


def _require_task_key(task: str, inner: str, where: str) -> None:
    check_task_name(task)
    if inner == "weight":
        return
    prefix = f"tasks.{task}."
    declared = find_key(mapping_of(inner) or inner)
    if declared is None or inner.startswith("tasks."):
        allowed = [key for key, each in FIELDS.items() if each.is_per_task]
        _refuse_unknown(prefix, inner, where, ["weight", *allowed])
    elif not declared.is_per_task:
        raise UserError(
            f"{prefix}{inner}{where}: a task cannot override this key. Set {inner} for the run."
        )


def _refuse_unknown(prefix: str, key: str, where: str, known: list[str]) -> None:
    inside = [prefix + each for each in known if each.startswith(f"{key}.")]
    if inside:
        raise UserError(
            f"{prefix}{key}{where} is a section. Set one of its keys: {', '.join(inside)}"
        )
    # A loose likeness would mislead: another trainer's `data.x.path` is not `model.path`.
    close = [each for each in known if each.endswith("." + key.split(".", 1)[-1])]
    if prefix and RENAMED.get(key) in known:
        close = [RENAMED[key]]
    if not close:
        candidates = known if prefix else [*known, *RENAMED]
        close = difflib.get_close_matches(key, candidates, n=1, cutoff=0.85)
    hint = "See docs/configuration.md."
    if close:
        hint = f"Did you mean {' or '.join(prefix + each for each in close)}?"
    raise UserError(f"unknown key {prefix}{key}{where}. {hint}")
