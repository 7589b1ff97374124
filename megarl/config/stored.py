"""Turns a config into what may be stored or shown: every key, and no secret.

A value from `${oc.env:NAME}` is stored as that reference. A secret that was written out is stored
as a placeholder, and a config that still holds one does not load.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf

from megarl.config.keys import FIELDS, assign, find_key, flatten, split_task_key
from megarl.config.references import escaped, resolved, variables_in
from megarl.config.schema import AlgorithmConfig, Config
from megarl.config.schema.fields import PUBLIC, VERBATIM
from megarl.config.tasks import task_settings
from megarl.utils.secrets import (
    HIDDEN,
    MIN_SEARCHED_LENGTH,
    hide_secrets,
    is_secret,
    masked,
    remember_secret,
    secrets_in,
)


def all_settings(config: Config) -> dict[str, Any]:
    """Return the run's keys and those that its tasks set, by dotted name, secrets included."""
    settings = flatten(config)
    for name in config.tasks:
        own = {"weight": None} | task_settings(config, name)
        settings |= {f"tasks.{name}.{key}": value for key, value in own.items()}
    return settings


def stored_settings(config: Config) -> dict[str, Any]:
    """Return all config values by dotted name, without secrets, for a checkpoint or a tracker."""
    return _Scrubber(all_settings(config), config.env_references).scrubbed()


def config_of(settings: Mapping[str, Any]) -> Config:
    """Build a config from stored settings as they are. Keys that they lack have their defaults."""
    config = Config(algorithm=AlgorithmConfig(settings.get("algorithm.name", AlgorithmConfig.name)))
    tasks: dict[str, Any] = {}
    for key, value in settings.items():
        task, inner = split_task_key(key)
        if task is not None:
            tasks.setdefault(task, {})[inner] = value
        elif key in FIELDS:
            assign(config, key, value)
    config.tasks = tasks
    return config


def to_yaml(config: Config) -> str:
    """Return the text of a config.yaml, from which `load_config` builds the same config again."""
    scrubber = _Scrubber(all_settings(config), config.env_references, escapes=True)
    tree: dict[str, Any] = {}
    for key, value in scrubber.scrubbed().items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return OmegaConf.to_yaml(tree)


def scrubbed_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a manifest's settings without the secrets that earlier releases stored in them."""
    return _Scrubber(settings, {}).scrubbed()


def scrubbed_yaml(text: str) -> str:
    """Return the text of a config.yaml without the secrets that earlier releases stored in it."""
    try:
        tree = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError):
        tree = None
    if not isinstance(tree, dict):
        return hide_secrets(masked(text))
    places = {key: (node, name) for key, node, name in _places(tree, "")}
    settings = {key: node[name] for key, (node, name) in places.items()}
    scrubbed = scrubbed_settings(settings)
    if scrubbed == settings:
        return text
    for key, (node, name) in places.items():
        node[name] = scrubbed[key]
    return str(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))


def _places(node: dict[Any, Any], prefix: str) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    for name, value in node.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and find_key(key) is None:
            yield from _places(value, f"{key}.")
        else:
            yield key, node, name


def resolved_setting(settings: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """Return a config value that a checkpoint has stored, with environment variables resolved."""
    value = settings.get(key, default)
    if "${oc.env:" not in str(value):
        return value
    return resolved(OmegaConf.create({key: value}))[key]


def remember_secrets(config: Config) -> None:
    """Have this process hide a config's secrets in every message from now on."""
    for reference in config.env_references.values():
        for name, value in variables_in(reference).items():
            remember_secret(value, f"${{oc.env:{name}}}")
    for secret in _Scrubber(all_settings(config), config.env_references).secrets:
        remember_secret(secret)


class _Scrubber:
    """Replaces the secrets in a set of flat settings with references or placeholders.

    Args:
        references: `Config.env_references`.
        escapes: the result will be loaded again, so a `${` that is no reference must be escaped.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        references: Mapping[tuple[str, str], str],
        escapes: bool = False,
    ) -> None:
        self._settings = settings
        self._references = references
        self._escapes = escapes
        # A first pass finds the secrets, so that a copy under another key is hidden too.
        self.secrets: set[str] = set()
        self.scrubbed()

    def scrubbed(self) -> dict[str, Any]:
        return {key: self._scrub(key, value) for key, value in self._settings.items()}

    def _scrub(self, key: str, value: Any, has_secret_name: bool = False) -> Any:
        reference = self._references.get((key, repr(value)))
        if reference is not None:
            if has_secret_name:
                self.secrets.add(str(value))
            return masked(reference, _is_prose(key))
        if isinstance(value, dict):
            return {
                name: self._scrub(key, item, has_secret_name or is_secret(str(name), item))
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            # A command line may be a list, as in ["--api-key", "..."].
            items = []
            for before, item in zip(["", *map(str, value)], value, strict=False):
                follows_flag = before.startswith("-") and " " not in before
                is_flagged = follows_flag and is_secret(before, item)
                items.append(self._scrub(key, item, has_secret_name or is_flagged))
            return items
        if has_secret_name and value is not None and not isinstance(value, bool):
            if "${oc.env:" in str(value):  # a stored reference
                return value
            self.secrets.add(str(value))
            return HIDDEN
        return self._scrub_text(key, value) if isinstance(value, str) else value

    def _scrub_text(self, key: str, text: str) -> str:
        declared = find_key(key)
        if declared is None or PUBLIC not in declared.markers:
            self.secrets.update(secrets_in(text, _is_prose(key)))
            text = masked(text, _is_prose(key))
            for secret in sorted(self.secrets, key=len, reverse=True):
                if _is_distinctive(secret):
                    text = text.replace(secret, HIDDEN)
        return str(escaped(text)) if self._escapes else text


def _is_prose(key: str) -> bool:
    declared = find_key(key)
    return declared is not None and VERBATIM in declared.markers


def _is_distinctive(secret: str) -> bool:
    """Tell whether a secret is unlikely to be part of another text by chance, as a word may be."""
    return len(secret) >= MIN_SEARCHED_LENGTH and not secret.isalpha() and secret != HIDDEN
