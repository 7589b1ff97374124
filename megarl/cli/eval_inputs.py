"""Finds the models that `megarl eval` is given, and the keys with which it samples them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megarl.checkpoint.finding import checkpoints_at, newest_whole
from megarl.checkpoint.format import read_manifest
from megarl.config import AlgorithmConfig, Config, PartialConfig, load_config, task_configs
from megarl.config.checks import check_rollout, ineffective_keys
from megarl.config.keys import split_task_key
from megarl.config.loading import load_stored, named_keys, print_note
from megarl.config.references import escaped
from megarl.config.sources import Settings, read_file
from megarl.models.adapter_export import CONFIG_FILE, WEIGHTS_FILE
from megarl.models.files import CONFIG_AND_TOKENIZER, find_folder
from megarl.observability.ledger import LEDGER, Ledger
from megarl.observability.run_folder import CONFIG
from megarl.utils.errors import UserError

# The beginnings of the keys that only training reads, and the exceptions.
_TRAINING_KEYS = (
    *("actor.", "critic.", "algorithm.", "trainer.", "model.lora.", "model.vision.train"),
    *("rollout.partial.", "rollout.sleep", "data.batch_size", "data.shuffle", "reward.unscored"),
    *("data.train_weights", "data.train_sources", "data.skip_", "weight"),
)
_READ_KEYS = ("trainer.seed", "trainer.timeout_s")
_SAMPLING_KEYS = ("n", "temperature", "top_k", "top_p")  # each has a twin that begins with val_


@dataclass
class Candidate:
    """A candidate is one model to evaluate: a folder, perhaps with an adapter, or a checkpoint.

    Attributes:
        name: as the user gave it.
        model: the folder or Hub name of its weights. A checkpoint has none until it is exported.
        base: where the user says that a checkpoint's `model.path` now is.
        overrides: its `model.overrides`.
        settings: the keys that its run has stored.
    """

    name: str
    model: str = ""
    adapter: str | None = None
    checkpoint: Path | None = None
    base: str | None = None
    step: int | None = None
    overrides: Settings = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)


@dataclass
class Evaluation:
    """Holds one or two candidates, the keys that both are sampled with, and the k of pass@k."""

    candidates: list[Candidate]
    config: Config
    ks: list[int]


def read_evaluation(
    words: Sequence[str], file: str | None, ks: list[int] | None, ranks: int
) -> Evaluation:
    """Understand the command line, and refuse what can be known to be wrong without a model.

    Args:
        words: the models and the `key=value` arguments.
        file: the value of --config, which takes the place of a run's stored keys.
    """
    # A sweep's folders may have names such as lr=1e-5.
    names = [word for word in words if "=" not in word or Path(word).expanduser().is_dir()]
    overrides = [word for word in words if word not in names]
    if len(names) not in (1, 2) or any(name.startswith("-") or not name for name in names):
        raise UserError(
            f"eval takes one or two runs, checkpoints, adapters or models, not {names}. See: "
            "megarl eval --help"
        )
    candidates = [_find(name) for name in names]
    config = _load(candidates, file, overrides)
    named = named_keys(overrides)
    _apply_model_keys(candidates, config, named)
    ks = _settle_sampling(config, ks, named)

    config.algorithm = AlgorithmConfig()
    config.rollout.partial = PartialConfig()
    config.model.vision.train = False
    config.model.path = candidates[0].name
    if "rollout.tensor_parallel" not in named:  # the run may have had more ranks
        config.rollout.tensor_parallel_optional = True
    check_rollout(config, ranks)
    _name_unread_keys(config, named)
    _keep_validated_tasks(config)
    return Evaluation(candidates, config, ks)


def _find(name: str) -> Candidate:
    folder = Path(name).expanduser()
    is_run = (folder / LEDGER).exists() or (folder / "hf").is_dir()
    is_model = (folder / "config.json").exists() or (folder / CONFIG_FILE).exists()
    if is_run or (checkpoints_at(folder) and not is_model):
        return _find_trained(name, folder)
    folder = find_folder("eval", name, CONFIG_AND_TOKENIZER)
    if (folder / "config.json").exists():
        return Candidate(name, model=name)
    if not (folder / CONFIG_FILE).exists():
        raise UserError(f"eval: {name} is no run, checkpoint, adapter or model")
    try:
        base = json.loads((folder / CONFIG_FILE).read_bytes()).get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise UserError(f"cannot read {folder / CONFIG_FILE}: {error}") from None
    adapter = find_folder("eval", name, [WEIGHTS_FILE])
    return Candidate(name, model=str(base or ""), adapter=str(adapter))


def _find_trained(name: str, folder: Path) -> Candidate:
    """Describe a checkpoint, or a run by its latest weights: in `hf/`, or else in a checkpoint."""
    candidate = Candidate(name)
    checkpoints = checkpoints_at(folder)
    if checkpoints:
        candidate.checkpoint, manifest = newest_whole(
            folder, checkpoints, print_note, read_manifest
        )
        candidate.step = manifest.step
        candidate.settings = {
            key: value if "${oc.env:" in str(value) else escaped(value)
            for key, value in manifest.config.items()
        }
    ledger = Ledger(folder)
    entry = ledger.entries.get("hf", {})
    exported = entry.get("step") if "files" in entry else None  # else its export may be cut short
    is_latest = not checkpoints or (exported or -1) >= (candidate.step or 0)
    is_whole = (folder / "hf" / "config.json").exists()
    if is_latest and is_whole and (ledger.is_new or not ledger.is_foreign("hf")):
        candidate.model = str(folder / "hf")
        candidate.checkpoint = None
        candidate.step = exported
    elif not checkpoints:
        raise UserError(f"eval: the run {name} has neither a checkpoint nor a model in hf/")
    if (folder / CONFIG).exists():
        candidate.settings = read_file(str(folder / CONFIG))
    return candidate


def _load(candidates: list[Candidate], file: str | None, overrides: list[str]) -> Config:
    """Load the arguments on top of --config, or else of the first keys that a candidate brings."""
    stored = [candidate for candidate in candidates if candidate.settings]
    if file or not stored:
        return load_config(file, overrides)
    if len(candidates) > 1:
        print_note(f"both are evaluated with the keys of {stored[0].name}")
    settings = {
        key: value
        for key, value in stored[0].settings.items()
        if not _is_for_training(key) and key != "model.path"
    }
    tasks = filter(None, (split_task_key(key)[0] for key in stored[0].settings))
    return load_stored({f"tasks.{task}": {} for task in tasks} | settings, overrides)


def _is_for_training(key: str) -> bool:
    return split_task_key(key)[1].startswith(_TRAINING_KEYS) and key not in _READ_KEYS


def _apply_model_keys(candidates: list[Candidate], config: Config, named: set[str]) -> None:
    """Give the candidates `model.overrides`, and an argument `model.path` as their base model."""
    if "model.lora.adapter" in named:
        raise UserError("model.lora.adapter: give eval the adapter's folder in place of the model")
    if "model.path" in named:
        if not any(candidate.adapter or candidate.checkpoint for candidate in candidates):
            raise UserError(
                "model.path is only for the base of an adapter or a checkpoint. Drop it."
            )
        for candidate in candidates:
            if candidate.adapter:
                candidate.model = config.model.path
            candidate.base = config.model.path
    has_new_overrides = any(key.startswith("model.overrides") for key in named)
    for candidate in candidates:
        if has_new_overrides or not candidate.settings:  # a run's model has its own built in
            candidate.overrides = config.model.overrides
        if candidate.adapter and not candidate.model:
            raise UserError(f"the adapter {candidate.name} names no base model. Set model.path.")


def _settle_sampling(config: Config, ks: list[int] | None, named: set[str]) -> list[int]:
    """Make the `rollout.val_` keys fit the k of pass@k, and return those in order."""
    rollout = config.rollout
    given = {}  # the argument that has set each validation key
    for name in _SAMPLING_KEYS:
        own = [key for key in (f"rollout.{name}", f"rollout.val_{name}") if key in named]
        if len(own) > 1:
            raise UserError(f"for eval, {own[0]} means {own[1]}. Give one of them.")
        if own:
            given[name] = own[0]
            setattr(rollout, f"val_{name}", getattr(rollout, own[0].removeprefix("rollout.")))

    largest = max(ks or [1])
    if rollout.val_n < largest:
        if "n" in given:
            raise UserError(
                f"pass@{largest} needs at least {largest} samples of each prompt, and {given['n']} "
                f"is {rollout.val_n}. Raise that, or lower --k."
            )
        rollout.val_n = 2 * largest  # with k samples alone, a prompt's estimate is only 0 or 1
    wants_variety = largest > 1 or ("n" in given and rollout.val_n > 1)
    if wants_variety and not rollout.val_temperature and "temperature" not in given:
        for name in ("temperature", "top_k", "top_p"):  # as in training
            if name not in given:
                setattr(rollout, f"val_{name}", getattr(rollout, name))
    is_greedy = not rollout.val_temperature or rollout.val_top_k == 1
    if is_greedy and largest > 1:
        raise UserError(
            f"pass@{largest} needs samples that differ, and greedy ones do not. Set "
            "rollout.val_temperature above 0 and rollout.val_top_k to other than 1, or use --k 1."
        )
    return sorted(set(ks or ([1] if is_greedy else [1, rollout.val_n])))


def _name_unread_keys(config: Config, named: set[str]) -> None:
    unused = [key for key in named if _is_for_training(key) or key.endswith("data.train_files")]
    if unused:
        print_note(f"eval does not use {', '.join(sorted(unused))}")
    notes = {note.partition(" ")[0]: note for note in ineffective_keys(config)}
    for key in sorted(notes.keys() & named.difference(unused)):
        print_note(notes[key])


def _keep_validated_tasks(config: Config) -> None:
    validated = [name for name, task in task_configs(config).items() if task.data.val_files]
    if not validated:
        key = "tasks.NAME.data.val_files" if config.tasks else "data.val_files"
        raise UserError(
            f"there are no validation rows. Set {key}, or give a run's config.yaml as --config."
        )
    config.tasks = {name: task for name, task in config.tasks.items() if name in validated}
