"""Builds the config of each task from the run's keys and the task's overrides."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from megarl.config.keys import FIELDS, assign, flatten
from megarl.config.schema import Config, TaskConfig
from megarl.config.schema.fields import Condition
from megarl.utils.errors import UserError

DEFAULT_TASK = "default"  # the one task of a run without `tasks`

# Each line has the ways to settle one matter. A task that takes one inherits none of the others.
_ALTERNATIVES = (
    (
        ("rollout.environment",),
        ("rollout.agent",),
        ("rollout.agent_command",),
        ("rollout.tools", "rollout.mcp_servers"),
    ),
    (("reward.function",), ("reward.model",)),
    (("data.prompt_key",), ("data.prompt_template",)),
)
# Where the run sets a key on the left, those on the right describe that value. A task that
# replaces the value does not inherit them.
_COMPANIONS = {
    "data.train_files": ("data.train_weights", "data.train_sources", "data.val_files"),
    "reward.function": ("reward.weights", "reward.val_function"),
    "reward.model": ("reward.label", "reward.val_function"),
    "rollout.environment": ("reward.add_math",),
    "rollout.agent": ("reward.add_math",),
    "rollout.agent_command": ("reward.add_math",),
}


def task_configs(config: Config) -> dict[str, Config]:
    """Return a whole config for each task, in the user's order. A run without tasks is one task."""
    if not config.tasks:
        return {DEFAULT_TASK: config}
    return {name: _task_config(config, name) for name in config.tasks}


def task_weights(config: Config) -> dict[str, float] | None:
    """Return each task's share of the prompts, or None if the shares follow the numbers of rows."""
    weights = {name: task_settings(config, name).get("weight") for name in config.tasks}
    given = {name: weight for name, weight in weights.items() if weight is not None}
    if given and len(given) < len(weights):
        missing = ", ".join(f"tasks.{name}.weight" for name in weights if name not in given)
        raise UserError(
            f"tasks.{next(iter(given))}.weight is set, but not {missing}. Give every task a "
            "weight, or none to share the prompts by the number of rows."
        )
    return given or None


def task_settings(config: Config, name: str) -> dict[str, Any]:
    """Return the config keys that a task overrides, by dotted name without `tasks.NAME.`."""
    task: Any = config.tasks[name]
    if not isinstance(task, TaskConfig | Mapping):
        raise UserError(f"tasks.{name} must hold keys such as weight and data, not {task!r}")
    return dict(_leaves(task, ""))


def _leaves(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    entries = section if isinstance(section, Mapping) else vars(section)
    for name, value in entries.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping | SimpleNamespace) and key not in FIELDS:
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def key_prefix(config: Config, name: str) -> str:
    """Return the prefix of a task's config keys in error messages: `tasks.NAME.`, or nothing."""
    return f"tasks.{name}." if config.tasks else ""


def deciding_key(config: Config, name: str, key: str) -> str:
    """Return the config key from which a task has a value: its own `tasks.NAME.KEY`, or `key`."""
    is_own = config.tasks and key in task_settings(config, name)
    return f"tasks.{name}.{key}" if is_own else key


@contextmanager
def naming_task(config: Config, name: str) -> Iterator[None]:
    """This context manager adds a task's name and key prefix to each UserError raised inside.

    A key that the task inherits from the user's settings for the run keeps its name.
    """
    try:
        yield
    except UserError as error:
        prefix = key_prefix(config, name)
        if not prefix or prefix in str(error):
            raise
        inherited = inherited_keys(config, name)

        def renamed(match: re.Match[str]) -> str:
            key = match[0]
            is_tasks = key in FIELDS and FIELDS[key].is_per_task and key not in inherited
            return prefix + key if is_tasks else key

        message = re.sub(r"(?<![\w./])[a-z]+\.[a-z_]+", renamed, str(error))
        if prefix not in message:
            message = f"{message} (in tasks.{name})"
        raise type(error)(message) from None


def changed_keys(config: Config) -> list[str]:
    """Return the run's own keys whose values differ from their defaults."""
    defaults = flatten(Config())
    return [key for key, value in flatten(config).items() if value != defaults[key]]


def inherited_keys(config: Config, name: str) -> list[str]:
    """Return the run-level config keys that the user has changed and that a task inherits."""
    changed = changed_keys(config)
    if not config.tasks:
        return changed
    own = task_settings(config, name)
    values = flatten(_task_config(config, name))
    defaults = flatten(Config())
    return [
        key
        for key in changed
        if values[key] != defaults[key] and (key not in own or FIELDS[key].is_mapping)
    ]


def _task_config(config: Config, name: str) -> Config:
    own = task_settings(config, name)
    own.pop("weight", None)
    run = flatten(config)
    defaults = flatten(Config())
    references = {
        (key.removeprefix(f"tasks.{name}."), value): reference
        for (key, value), reference in config.env_references.items()
    }
    task = copy.deepcopy(dataclasses.replace(config, tasks={}, env_references=references))
    for key in _not_inherited(run, own, defaults):
        assign(task, key, defaults[key])
    for key, value in own.items():
        if FIELDS[key].is_mapping and value:
            value = run[key] | value
        elif key == "reward.function" and value is None:
            value = defaults[key]
        assign(task, key, copy.deepcopy(value))
    if own.get("reward.function") == "math" and "reward.add_math" not in own:
        task.reward.add_math = task.rollout.may_give_rewards
    # The run's option that would be refused here, as `reward.kwargs` beside the math reward, is
    # meant for the other tasks.
    for key, declared in FIELDS.items():
        conditions = declared.marked(Condition) if declared.is_per_task and key not in own else []
        if any(condition.refusal and not condition.is_met(task) for condition in conditions):
            assign(task, key, defaults[key])
    return task


def _not_inherited(run: dict[str, Any], own: dict[str, Any], defaults: dict[str, Any]) -> set[str]:
    """Return the run-level config keys that a task must not inherit, given its own overrides."""
    dropped: set[str] = set()
    for ways in _ALTERNATIVES:
        taken = [way for way in ways if any(own.get(key) for key in way)]
        if taken:
            dropped.update(key for way in ways if way not in taken for key in way)
    if "reward.function" in own:
        dropped.add("reward.model")
    if own.get("data.train_files", run["data.train_files"]) != run["data.train_files"]:
        dropped.add("data.skip_rows")  # the numbers would mean other rows
    for key, companions in _COMPANIONS.items():
        is_replaced = key in dropped or own.get(key, run[key]) != run[key]
        if run[key] != defaults[key] and is_replaced:
            dropped.update(companions)
    return dropped
