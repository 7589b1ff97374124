"""Merges defaults, the algorithm's preset, a YAML file and `key=value` arguments, in that order."""

import copy
import dataclasses
import difflib
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarl.config.algorithms import PRESETS
from megarl.config.ranges import checked_value, type_of
from megarl.config.schema import Config
from megarl.utils.errors import UserError, printable
from megarl.utils.textfile import open_text
from megarl.verl import translation as verl

# Any name may stand under these.
_FREE = (
    "model.overrides.",
    "algorithm.rejection.",
    "reward.kwargs.",
    "rollout.engine_kwargs.",
    "data.chat_template_kwargs.",
)


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


FIELDS = dict(_leaves(Config))


def flatten(config: Config) -> dict[str, Any]:
    return {key: operator.attrgetter(key)(config) for key in FIELDS}


def user_functions(config: Config) -> Iterator[tuple[str, str]]:
    """Each key that names a FILE.py:NAME, with that reference."""
    for key, value in flatten(config).items():
        if (built_in := FIELDS[key].metadata.get("built_in")) is not None and value:
            names = value if isinstance(value, list) else [value]
            yield from ((key, name) for name in names if name not in built_in)


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_escaped(dataclasses.asdict(config)))


def _escaped(value: Any) -> Any:
    """OmegaConf would take `${x}`, which LaTeX has too, for a reference to another key."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds the recipes inside the package, a checkout beside it.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def print_note(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(printable(f"note: {text}"), file=sys.stderr)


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
    if isinstance(overrides, str | Mapping) or not all(isinstance(x, str) for x in overrides):
        raise UserError(f'overrides must be a list such as ["actor.lr=1e-5"], not {overrides!r}')
    mistakes: list[str] = []
    arguments = _parse_overrides(overrides, note, mistakes)
    given = arguments
    with _collected(mistakes):
        given = (_read_file(os.fspath(file)) if file else {}) | arguments
    given = verl.translate(given, list(filter(_is_ours, given)), arguments, note, mistakes)
    preset = PRESETS.get(str(given.get("algorithm.name")), {})
    merged = OmegaConf.structured(Config)
    has_episodes = given.get("rollout.environment") or given.get("rollout.agent")
    merged.reward.add_math = bool(has_episodes) and given.get("reward.function") == "math"
    for key, value in ({f"algorithm.{k}": v for k, v in preset.items()} | given).items():
        if _type_of(key) in (list[str], list[float]) and not isinstance(value, list):
            value = [] if value in (None, "") else [value]
        try:
            OmegaConf.update(merged, key, value, merge=False)
        except OmegaConfBaseException:
            mistakes.append(f"{key} must be {_type_in_words(key)}, not {value!r}")
    try:
        config = cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return validated(config, mistakes)


def validated(config: Config, mistakes: Sequence[str] = ()) -> Config:
    """A copy whose values have their keys' types and ranges. A script may have assigned to them."""
    if not isinstance(config, Config):
        raise UserError(f"expected a config from megarl.load_config, not {config!r:.60}")
    config, found = copy.deepcopy(config), list(mistakes)
    for key, value in list(_assigned(config)):
        section, _, name = key.rpartition(".")
        with _collected(found):
            if key not in FIELDS:
                _require_known(key, "")
                raise UserError(f"{key} cannot be assigned. Pass it to load_config.")
            value = checked_value(key, FIELDS[key], value)
            setattr(operator.attrgetter(section)(config), name, value)
    if found:
        raise UserError("\n".join(found))
    return config


def _assigned(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(section).items():
        if dataclasses.is_dataclass(value):
            yield from _assigned(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@contextmanager
def _collected(mistakes: list[str]) -> Iterator[None]:
    """So that one message can name all mistakes."""
    try:
        yield
    except UserError as error:
        mistakes.append(str(error))


def _read_file(name: str) -> dict[str, Any]:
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
    return dict(_flatten_tree(tree, "", f" in {path}"))


def _flatten_tree(tree: Mapping[Any, Any], prefix: str, where: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and not key.startswith(_FREE):
            yield from _flatten_tree(value, f"{key}.", where)
        elif value is not None or not (_keys_under(key) or key + "." in _FREE):  # may be empty
            _require_known(key, where)
            yield key, value


def _parse_overrides(
    texts: Sequence[str], note: Callable[[str], None], mistakes: list[str]
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    remaining = iter(texts)
    for text in remaining:
        if (flag := text.partition("=")[0]) in verl.HYDRA_FLAGS:
            note(f"ignored {text if flag != text else f'{flag} {next(remaining, flag)}'}: no Hydra")
        else:
            with _collected(mistakes):
                given.update(_parse_override(text))
    return given


def _parse_override(text: str) -> dict[str, Any]:
    key, equals, value = text.lstrip("+").partition("=")  # Hydra marks a new key with a plus
    if not equals:
        raise UserError(f"cannot understand the argument {text!r}: write key=value")
    is_tree = value.startswith("{") and not _is_ours(key) and verl.is_section(key)
    if not is_tree:
        _require_known(key, "")
    if "threshold" in key and re.fullmatch(r"[\d.]+_[\d.]+", value):
        return {key: value}  # verl's LOW_HIGH, which YAML may take for one number
    if key in FIELDS and FIELDS[key].metadata.get("verbatim") and value != "null":
        is_quoted = re.fullmatch(r"'[^']*'|\"[^\"]*\"", value)
        return {key: _escaped(value[1:-1] if is_quoted else value)}
    is_text = _type_of(key) in (str, str | None, list[str], str | list[str])
    if is_text and value != "null" and not value.startswith(("[", "'", '"')):
        return {key: value}  # YAML would turn a folder named 007 into 7
    if is_tree:  # Hydra needs no space after a colon, and YAML does
        value = re.sub(r"([{,]\s*\w+):", r"\1: ", value)
    try:
        parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"{key} must be {_type_in_words(key)}, not {value!r}") from None
    tree = {key: cast(dict[str, Any], parsed)["value"]}
    return dict(_flatten_tree(tree, "", "")) if is_tree else tree


def _keys_under(section: str) -> list[str]:
    return [key for key in FIELDS if key.startswith(f"{section}.")]


def _is_ours(key: str) -> bool:
    return key in FIELDS or key.startswith(_FREE)


def _type_of(key: str) -> Any:
    field = FIELDS.get(verl.RENAMED.get(key, key))
    return type_of(field) if field else None


def _require_known(key: str, where: str) -> None:
    if _is_ours(key) or verl.knows(key):
        return
    if key.startswith(verl.SECTIONS):
        raise UserError(verl.unknown(key + where, key))
    if inside := _keys_under(key):
        raise UserError(f"{key}{where} is a section. Set one of its keys: {', '.join(inside)}")
    # A mere likeness would do harm: another trainer's `data.x.path` is not `model.path`.
    same_name = [known for known in FIELDS if known.endswith("." + key.split(".", 1)[-1])]
    close = same_name or difflib.get_close_matches(key, [*FIELDS, *verl.RENAMED], n=1, cutoff=0.85)
    hint = f"Did you mean {' or '.join(close)}?" if close else "See docs/configuration.md."
    raise UserError(f"unknown key {key}{where}. {hint}")


def _type_in_words(key: str) -> str:
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    kind = _type_of(key)
    if kind == list[float]:
        return "a list of numbers"
    if kind in (None, dict[str, Any]):
        return "valid YAML" if kind is None else "names with values"
    return next((words[t] for t in words if kind in (t, t | None)), "a name or a list of names")
