"""Writes a trained model as a Hugging Face folder, which transformers and vLLM load."""

import itertools
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from megarl.models.reader import INDEX, SINGLE_FILE, WeightReader
from megarl.models.spec import ModelSpec
from megarl.models.storage import NamedTensors, as_stored
from megarl.models.towers import Tower
from megarl.utils.errors import UserError

SHARD_BYTES = 4 * 2**30
_WEIGHT_FILES = (SINGLE_FILE, "model-[0-9]*.safetensors", INDEX)
# They are copied, not saved again, since transformers 4 cannot read all that version 5 writes.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model*",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
)
_TOKENIZER_CODE = "tokenization_*.py"  # which tokenizer_config.json may name, as Kimi's does


def export(
    folder: Path, tensors: NamedTensors, write: Callable[[Path, NamedTensors], None] | None
) -> None:
    """Gather a model from all ranks and write it into a folder, keeping the user's files there.

    Args:
        folder: need not exist or be empty.
        tensors: every rank reads them to their end, also after a failure, since gathering them is
            a collective operation.
        write: on one rank, a function that writes the tensors into a new folder. None on the rest.
    """
    try:
        if write:
            draft = folder.with_name(f".{folder.name}.new")
            write(draft, tensors)
            _publish(draft, folder)
    except Exception as error:  # safetensors does not raise OSError
        raise UserError(f"cannot write the model to {folder}: {error}") from None
    finally:
        deque(tensors, maxlen=0)


def write_model(
    folder: Path,
    spec: ModelSpec,
    stop_ids: Iterable[int],
    tensors: NamedTensors,
    base: WeightReader | None = None,
) -> None:
    """Write a model's weights, config and tokenizer into a new folder.

    Args:
        folder: is replaced once the new one is complete.
        spec: the model that training began with, whose folder has the config and the tokenizer.
        stop_ids: the tokens that ended a turn in the run.
        tensors: the trained weights, whole and with any adapters merged in.
        base: the source of tensors that are not trained, such as a frozen vision tower.
    """
    remaining = iter(tensors)
    first_name, first_tensor = next(remaining)
    dtype = first_tensor.dtype
    fixed = base.fixed() if base else ()
    carried = base.carried(dtype) if base else ()
    stored = as_stored(spec, itertools.chain([(first_name, first_tensor)], remaining, fixed))
    with drafted(folder) as draft:
        _write_weights(draft, itertools.chain(stored, carried))
        write_description(draft, spec, stop_ids, dtype)


def write_description(
    folder: Path, spec: ModelSpec, stop_ids: Iterable[int], dtype: torch.dtype | None = None
) -> None:
    """Write all of a Hugging Face folder but its weights: the configs and the tokenizer's files.

    Args:
        folder: is created if it is missing.
        spec: the model whose files are copied.
        stop_ids: the tokens at which generation must stop. A base model's own config lacks its chat
            template's end of turn.
        dtype: that of the weights, for config.json. None leaves it as it is.
    """
    folder.mkdir(exist_ok=True)
    _write_json(folder / "config.json", _model_config(spec, dtype))
    _write_json(folder / "generation_config.json", _generation_config(spec, stop_ids))
    for file in _matching(spec.folder, [*_TOKENIZER_FILES, _TOKENIZER_CODE]):
        copy = folder / file.relative_to(spec.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    if spec.tower:
        write_image_sizes(folder, spec.tower)


def write_image_sizes(folder: Path, tower: Tower) -> None:
    """Make the image processor in a model's folder scale images as the run's `model.vision` did."""
    if all(getattr(tower.options, key) is None for key in tower.keys):
        return
    for file in _matching(folder, ["preprocessor_config.json", "processor_config.json"]):
        config = json.loads(file.read_bytes())
        section = config if file.name.startswith("pre") else config.get("image_processor")
        if section is None:
            continue
        section.update(tower.processor_settings)
        # Qwen's older keys outrank `size`.
        for key, edge in {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}.items():
            if key in section:
                section[key] = section["size"][edge]
        _write_json(file, config)


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """This context manager yields an empty temporary folder, which replaces `folder` on success."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def in_shards(tensors: NamedTensors) -> Iterator[dict[str, torch.Tensor]]:
    """Copy a stream of tensors to the host, and yield them in groups of at most `SHARD_BYTES`."""
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses views
        size += tensor.nbytes
    yield shard


def _model_config(spec: ModelSpec, dtype: torch.dtype | None) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((spec.folder / "config.json").read_bytes())
    config.pop("quantization_config", None)
    config.pop("auto_map", None)  # the model's code that it names is neither run nor copied
    if spec.family.known_as:  # so that transformers loads it without that code
        config["model_type"] = spec.family.known_as
    if dtype is None:
        return config
    for section in (config, config.get("text_config")):
        if section:
            section["dtype"] = str(dtype).removeprefix("torch.")
            if "torch_dtype" in section:  # transformers 4's name
                section["torch_dtype"] = section["dtype"]
    return config


def _generation_config(spec: ModelSpec, stop_ids: Iterable[int]) -> dict[str, Any]:
    file = spec.folder / "generation_config.json"
    if file.exists():
        config: dict[str, Any] = json.loads(file.read_bytes())
    else:  # once this file exists, transformers no longer takes these from config.json
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        config = {key: getattr(spec.hf_config, key, None) for key in keys}
    own = config.get("eos_token_id")
    if not isinstance(own, list):
        own = [] if own is None else [own]
    missing = sorted(set(stop_ids).difference(own))
    if missing:
        config["eos_token_id"] = own + missing
    return config


def _write_weights(folder: Path, tensors: NamedTensors) -> None:
    """Write tensors as one safetensors file or, if they are large, as several with an index."""
    file_of: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(in_shards(tensors), 1):
        name = f"model-{number:05d}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        file_of.update(dict.fromkeys(shard, name))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / name).rename(folder / SINGLE_FILE)
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
        _write_json(folder / INDEX, index)


def _publish(draft: Path, folder: Path) -> None:
    """Move a finished export's files from its temporary folder over those of any earlier model."""
    if not folder.exists():
        draft.rename(folder)
        return
    if _matching(draft, _WEIGHT_FILES):
        # A file that is left over, such as a chat template, could outrank the new model's.
        for stale in _matching(folder, [*_WEIGHT_FILES, *_TOKENIZER_FILES]):
            stale.unlink()
    files = [path for path in draft.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: file.name == INDEX):  # the index after its shards
        target = folder / file.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        shutil.move(file, target)
    shutil.rmtree(draft)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2))
