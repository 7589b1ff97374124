"""Reads keys from a YAML file or from `key=value` arguments, into a dict by dotted name."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarl.config.keys import FIELDS, find_key, mapping_of, split_task_key
from megarl.config.references import escaped
from megarl.config.schema.fields import VERBATIM
from megarl.config.validation import (
    check_task_name,
    collected,
    is_own_key,
    keys_under,
    require_known,
)
from megarl.utils.errors import UserError
from megarl.utils.secrets import HIDDEN, is_secret, masked
from megarl.utils.textfile import open_text
from megarl.verl import translation as verl
from megarl.verl.keys import RENAMED

Settings = dict[str, Any]


def recipes() -> dict[str, Path]:
    """Return the file of each recipe that ships with megarl, by the recipe's name."""
    package = Path(__file__).parents[1]
    # A wheel holds the recipes inside the package, a checkout beside it.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_file(name: str) -> Settings:
    """Return the keys of a YAML file, or of the recipe with that name."""
    path = Path(name).expanduser()
    if not path.is_file():
        known = recipes()
        if name.removesuffix(".yaml") not in known:
            raise UserError(f"--config {name}: no such file or recipe. Recipes: {', '.join(known)}")
        path = known[name.removesuffix(".yaml")]
    try:
        with open_text(path) as stream:
            tree = OmegaConf.to_container(OmegaConf.load(stream))
    except (OSError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"cannot read {path} as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections of keys, such as 'model:' and 'data:'")
    return dict(_flattened(tree, "", f" in {path}"))


def is_task_section(key: str) -> bool:
    """Tell whether a dotted name is `tasks` or `tasks.NAME`, with no key of the task after it."""
    return key == "tasks" or (key.startswith("tasks.") and key.count(".") == 1)


def _flattened(tree: Mapping[Any, Any], prefix: str, where: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if prefix == "tasks.":
            check_task_name(name)
            yield key, {}  # a task exists even if it overrides nothing
        is_empty_section = value is None and (
            is_task_section(key) or keys_under(split_task_key(key)[1])
        )
        if is_empty_section:
            continue
        # `kwargs: {}` under a task says that the task takes none of the run's.
        is_value = mapping_of(key) or (value == {} and find_key(key))
        if isinstance(value, dict) and not is_value:
            yield from _flattened(value, f"{key}.", where)
        elif is_task_section(key):
            raise UserError(f"{key}{where} must hold names with values, as in tasks.math.weight=3")
        else:
            require_known(key, where)
            yield key, value


def read_arguments(
    texts: Sequence[str], note: Callable[[str], None], mistakes: list[str]
) -> Settings:
    """Return the keys of `key=value` arguments, and add what is wrong with any to `mistakes`."""
    given: Settings = {}
    remaining = iter(texts)
    for text in remaining:
        flag, equals, value = text.partition("=")
        with collected(mistakes):
            if flag in verl.HYDRA_FLAGS:
                value = value if equals else next(remaining, "")
                verl.check_hydra_flag(flag, value)
                note(f"ignored {flag} {value}: no Hydra")
            else:
                for key, parsed in _read_argument(text).items():
                    given.pop(key, None)  # a repeated key takes effect at its last place
                    given[key] = parsed
    return given


def _read_argument(text: str) -> Settings:
    key, equals, value = text.lstrip("+").partition("=")  # Hydra marks a new key with a plus
    if not equals:
        raise UserError(f"cannot understand the argument {text!r}: write key=value")
    if is_task_section(key) and value == "null":
        return {key: None}
    is_verl_tree = value.startswith("{") and not is_own_key(key) and verl.is_section(key)
    if is_verl_tree or is_task_section(key):
        # Hydra needs no space after a colon, and YAML does.
        tree = _parsed(key, re.sub(r"([{,]\s*\w+):", r"\1: ", value))
        section, dot, name = key.rpartition(".")
        return dict(_flattened({name: tree}, section + dot, ""))
    require_known(key)
    if "threshold" in key and re.fullmatch(r"[\d.]+_[\d.]+", value):
        return {key: value}  # verl's LOW_HIGH, which YAML may take for one number
    declared = find_key(key) or FIELDS.get(RENAMED.get(key, ""))
    if declared is None or value == "null":
        return {key: _parsed(key, value)}
    if VERBATIM in declared.markers:
        is_quoted = re.fullmatch(r"'[^']*'|\"[^\"]*\"", value)
        return {key: escaped(value[1:-1] if is_quoted else value)}
    if declared.is_text and not value.startswith(("[", "'", '"')):
        return {key: value}  # YAML would turn a folder named 007 into 7
    try:
        return {key: _parsed(key, value)}
    except UserError:
        if not declared.is_text and not declared.is_list:
            declared.converted(key, value)  # its error names the type that the key takes
        raise


def _parsed(key: str, value: str) -> Any:
    try:
        tree = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))
    except (yaml.YAMLError, OmegaConfBaseException):
        shown = HIDDEN if is_secret(key.rpartition(".")[2], value) else masked(value)
        raise UserError(f"{key} must be valid YAML, not {shown!r}") from None
    return cast(Settings, tree)["value"]
