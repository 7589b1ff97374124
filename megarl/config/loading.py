"""Merges defaults, the algorithm's preset, a YAML file and `key=value` arguments, in that order."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarl.config.algorithms import algorithms, preset
from megarl.config.keys import FIELDS, find_key, flatten, function_names
from megarl.config.references import env_references, resolved, variables_in
from megarl.config.schema import Config
from megarl.config.schema.fields import PUBLIC, UserCode
from megarl.config.sources import Settings, is_task_section, read_arguments, read_file, recipes
from megarl.config.stored import all_settings
from megarl.config.tasks import task_configs
from megarl.config.validation import collected, is_own_key, refuse, validated
from megarl.utils.errors import UserError, printable
from megarl.utils.secrets import hide_secrets, masked, remember_secret, secrets_in
from megarl.verl import translation as verl

__all__ = [
    "FIELDS",
    "flatten",
    "load_config",
    "load_stored",
    "named_keys",
    "print_note",
    "recipes",
    "user_functions",
    "validated",
]


def print_note(text: str) -> None:
    """Print a remark for the user to standard error, on the job's first rank alone."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(hide_secrets(f"note: {text}")), file=sys.stderr)


def user_functions(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each config key that names a user's function, with its FILE.py:NAME, tasks included."""
    for key, value in all_settings(config).items():
        declared = find_key(key)
        for code in declared.marked(UserCode) if declared else []:
            yield from ((key, name) for name in function_names(value) if name not in code.built_in)


def load_config(
    file: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    note: Callable[[str], None] = print_note,
) -> Config:
    """Build a config as the command line does. docs/configuration.md lists the keys.

    Args:
        file: a recipe's name, a YAML file, or None for the defaults.
        overrides: texts such as `"trainer.steps=5"`, which win over the file.
        note: gets each remark, for example on a key of verl's that is ignored.
    """
    return _load(lambda: read_file(os.fspath(file)) if file else {}, overrides, note)


def load_stored(settings: Settings, overrides: Sequence[str]) -> Config:
    """Build a config from the keys that a run has stored, by dotted name, and some arguments."""
    return _load(lambda: settings, overrides, print_note)


def _load(
    read: Callable[[], Settings], overrides: Sequence[str], note: Callable[[str], None]
) -> Config:
    if isinstance(overrides, str | Mapping) or not all(isinstance(x, str) for x in overrides):
        shown = masked(repr(overrides))
        raise UserError(f'overrides must be a list such as ["actor.lr=1e-5"], not {shown}')
    mistakes: list[str] = []
    arguments = read_arguments(overrides, note, mistakes)
    from_file: Settings = {}
    with collected(mistakes):
        from_file = read()
    if (from_file | arguments).get("trainer.fork_from") and "algorithm.name" in arguments:
        from_file = _without_own_preset(from_file)
    given = verl.translate(from_file, arguments, is_own_key, _advantage_of, note, mistakes)
    if mistakes:
        # A secret may stand in the very argument that was not understood.
        for secret in secrets_in(" ".join(overrides)):
            remember_secret(secret)

    tree = _merged(given, mistakes)
    try:
        _apply_preset(tree, given, arguments, note)
        config = _built(Config(), resolved(tree))
    except UserError as error:
        refuse([*mistakes, str(error)])
    config.env_references = _env_references(config, tree)
    config = validated(config, mistakes)
    if _names_math_beside_episodes(config, given, arguments):
        config.reward.add_math = True
    return config


def named_keys(overrides: Sequence[str]) -> set[str]:
    """Return megarl's names of the keys that some valid `key=value` arguments set directly."""
    return {verl.renamed(key) for key in read_arguments(overrides, lambda _: None, [])}


def _preset(name: Any) -> Settings:
    """Return the config defaults that an `algorithm.name` selects, or none if it is unknown."""
    return preset(name) if isinstance(name, str) and name in algorithms() else {}


def _without_own_preset(settings: Settings) -> Settings:
    """Drop a file's `algorithm` keys that only repeat what its `algorithm.name` selects.

    A run's config.yaml names every key, and would keep a fork from changing the algorithm by name.
    """
    selected = vars(Config().algorithm) | _preset(settings.get("algorithm.name"))
    repeated = [(f"algorithm.{name}", value) for name, value in selected.items()]
    return {key: value for key, value in settings.items() if (key, value) not in repeated}


def _advantage_of(name: str | None) -> str:
    return str(_preset(name).get("advantage", Config().algorithm.advantage))


def _merged(given: Settings, mistakes: list[str]) -> DictConfig:
    """Merge the given settings over the config's defaults, leaving `${...}` unresolved."""
    defaults = dataclasses.asdict(Config())
    del defaults["env_references"]
    tree = OmegaConf.create(defaults)
    for key, value in given.items():
        task = key.removeprefix("tasks.")
        try:
            if not is_task_section(key):
                OmegaConf.update(tree, key, value, merge=False)
            elif key == "tasks":
                tree.tasks = {}
            elif value is not None:
                tree.tasks.setdefault(task, {})
            elif tree.tasks.pop(task, None) is None:
                mistakes.append(f"{key}=null removes a task, but there is none of that name")
        except (OmegaConfBaseException, TypeError, ValueError) as error:
            mistakes.append(f"{key}: {str(error).splitlines()[0]}")
    return tree


def _apply_preset(
    tree: DictConfig, given: Settings, arguments: Settings, note: Callable[[str], None]
) -> None:
    """Set the keys that `algorithm.name` selects, unless the user has set them."""
    name = str(resolved(tree)["algorithm"]["name"])
    for inner, value in _preset(name).items():
        key = f"algorithm.{inner}"
        if key not in given:
            tree.algorithm[inner] = value
        elif "algorithm.name" in arguments and key not in arguments and given[key] != value:
            note(f"algorithm.name={name} would set {key}={value}, but it stays {given[key]}")


def _built(default: Any, values: Mapping[str, Any]) -> Any:
    """Return a dataclass of the same type as `default`, with the values of a tree of dicts."""
    fields = {}
    for name, value in values.items():
        inner = getattr(default, name)
        fields[name] = _built(inner, value) if dataclasses.is_dataclass(inner) else value
    return type(default)(**fields)


def _names_math_beside_episodes(config: Config, given: Settings, arguments: Settings) -> bool:
    """Tell whether the user asks for the math reward beside an environment's or an agent's own.

    A stored config names every key, so there `reward.add_math` decides, unless an argument asks.
    """

    def has_own_rewards(each: Config) -> bool:
        return each.rollout.may_give_rewards

    # If some task has single turns, the run's math reward is meant for that task.
    is_beside = has_own_rewards(config) or all(map(has_own_rewards, task_configs(config).values()))
    if not is_beside or config.reward.function != "math":
        return False
    return any(
        "reward.function" in source and "reward.add_math" not in source
        for source in (given, arguments)
    )


def _env_references(config: Config, tree: DictConfig) -> dict[tuple[str, str], str]:
    """Return the `${oc.env:...}` references to save in place of environment variables' values."""
    as_written = OmegaConf.to_container(tree)
    assert isinstance(as_written, dict)
    variables = variables_in(as_written)
    written = all_settings(_built(Config(), {str(k): v for k, v in as_written.items()}))
    references = {}
    for key, value in all_settings(config).items():
        declared = find_key(key)
        if declared is None:  # an entry of a mapping, which its key covers
            continue
        found = list(env_references(written[key], value, variables))
        if found and not _is_public(key, value):
            for part, reference in found:
                references[key, repr(part)] = reference
                for name, text in variables_in(reference).items():
                    remember_secret(text, f"${{oc.env:{name}}}")
    return references


def _is_public(key: str, value: Any) -> bool:
    """Tell whether a config value cannot be a secret, as with a number, a boolean or a choice."""
    declared = find_key(key)
    assert declared is not None
    try:
        declared.converted(key, value)
    except UserError:
        return False
    return PUBLIC in declared.markers or declared.is_closed
