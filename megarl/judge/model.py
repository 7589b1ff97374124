"""Describes a judge by its files: what it needs of a device, and whether it can be served.

A judge is never trained, so it may be of any family that transformers and vLLM know.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megarl.config import Config, RewardConfig, task_configs
from megarl.config.tasks import deciding_key
from megarl.distributed import device
from megarl.models.files import CONFIG_AND_TOKENIZER, WEIGHTS, find_folder
from megarl.utils.errors import UserError

USUAL_NODE = 8  # GPUs, for a job that is only planned
_CACHE_SHARE_OF_GPU = 0.1
_CACHE_ON_CPU = 1 * device.GIB
_LIBRARIES_ON_CPU = 2 * device.GIB  # the server's process and its engine's
_LIBRARIES_ON_GPU = 2 * device.GIB  # assumed, for the CUDA context and what sleep does not free
_ACTIVATIONS_ON_GPU = 2 * device.GIB  # assumed
_VOCABULARY_PADDING = 64  # vLLM's
_OTHER_SPLIT_SIZES = ("moe_intermediate_size", "linear_num_key_heads")


class JudgeMemory(NamedTuple):
    """Holds the bytes that a judge takes of one device. Sleep frees all but `libraries`."""

    weights: float
    cache: float
    activations: float
    libraries: float


@dataclass(frozen=True)
class JudgeModel:
    """Holds the sizes of a chat model that a job serves to its rewards.

    Attributes:
        key: the config key that names it, for messages.
        name: that key's value.
        weight_bytes: of the whole model, as vLLM holds it.
        prefill_bytes: the activations of a prompt that fills the model's context.
        tensor_parallel_sizes: those that divide the model, and fit on a node.
        kv_cache_gb: `reward.judge_kv_cache_gb`.
    """

    key: str
    name: str
    folder: Path
    architecture: str
    is_quantized: bool
    weight_bytes: float
    prefill_bytes: float
    tensor_parallel_sizes: tuple[int, ...]
    kv_cache_gb: float | None

    def tensor_parallel(self, engine_ranks: int) -> int:
        """Return over how many of an engine replica's devices its judge is split."""
        most = engine_ranks if device.is_gpu() else 1
        return max(size for size in self.tensor_parallel_sizes if size <= most)

    def memory(self, engine_ranks: int, device_bytes: float) -> JudgeMemory:
        """Estimate what the judge takes of each device that it is on."""
        weights = self.weight_bytes / self.tensor_parallel(engine_ranks)
        given = (self.kv_cache_gb or 0) * device.GIB
        if device.is_gpu():
            cache = given or _CACHE_SHARE_OF_GPU * device_bytes
            return JudgeMemory(weights, cache, _ACTIVATIONS_ON_GPU, _LIBRARIES_ON_GPU)
        cache = given or _CACHE_ON_CPU
        # A prompt is not chunked here, but it must fit the cache, where a token takes less room.
        return JudgeMemory(weights, cache, min(self.prefill_bytes, 4 * cache), _LIBRARIES_ON_CPU)

    def fetch_weights(self) -> None:
        """Download the judge's weights, unless they are here, and refuse a folder without any."""
        folder = find_folder(self.key, self.name, WEIGHTS)
        if not any(folder.glob("*.safetensors")):
            raise UserError(f"{self.key}: {self.name} has no weights in .safetensors files")


def find_judges(config: Config, tasks: Iterable[str], node_size: int) -> dict[str, JudgeModel]:
    """Describe the judge of each named task that has one. Tasks with equal keys share a judge.

    Args:
        node_size: the most GPUs that a judge can be split over.
    """
    configs = task_configs(config)
    distinct: dict[tuple[str, float | None], JudgeModel] = {}
    judges = {}
    for task in tasks:
        settings = configs[task].reward
        if not settings.judge:
            continue
        identity = (settings.judge, settings.judge_kv_cache_gb)
        if identity not in distinct:
            dtype = device.dtype(config.model.dtype)
            key = deciding_key(config, task, "reward.judge")
            distinct[identity] = _read(key, settings, dtype, node_size)
        judges[task] = distinct[identity]
    return judges


def _read(key: str, settings: RewardConfig, dtype: torch.dtype, node_size: int) -> JudgeModel:
    assert settings.judge is not None
    folder = find_folder(key, settings.judge, CONFIG_AND_TOKENIZER)
    model = _without_weights(key, folder)
    quantization = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
    text = model.config.get_text_config()
    itemsize = 2 if device.is_gpu() else dtype.itemsize  # a GPU computes in the files' 16 bits
    hidden = model.get_input_embeddings().weight.shape[1]
    layers = list(text.per_layer_config) if text.is_heterogeneous else [text]  # as in Gemma 4
    ffn = max(_widest_mlp(layer) or 4 * hidden for layer in layers)
    sizes = (n for n in range(1, node_size + 1) if all(_divides(each, ffn, n) for each in layers))
    context = getattr(text, "max_position_embeddings", None) or math.inf
    return JudgeModel(
        key,
        settings.judge,
        folder,
        architecture=type(model).__name__,
        is_quantized=bool(quantization),
        weight_bytes=_weight_bytes(model, itemsize, quantization),
        prefill_bytes=context * (3 * ffn + 6 * hidden) * itemsize,
        tensor_parallel_sizes=tuple(sizes),
        kv_cache_gb=settings.judge_kv_cache_gb,
    )


def _without_weights(key: str, folder: Path) -> Any:
    """Build a folder's model on the meta device, and refuse one that does not generate text."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = getattr(transformers, config.architectures[0])
        with torch.device("meta"):
            model = model_class(config)
    except Exception as error:  # its validators raise many kinds
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{key}: transformers cannot build the model of {folder / 'config.json'}: {cause}"
        ) from None
    if not model.can_generate():
        raise UserError(
            f"{key}: a {model_class.__name__} generates no text. Name a chat model, or give a "
            "sequence classifier as reward.model."
        )
    return model


def _weight_bytes(model: Any, itemsize: int, quantization: dict[str, Any] | None) -> float:
    count: int = sum(parameter.numel() for parameter in model.parameters())
    table: int = model.get_input_embeddings().weight.numel()
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    unquantized = table if is_tied else 2 * table  # the embedding and the LM head
    bits: float = 8 * itemsize
    if quantization:
        usual_bits = 4 if quantization.get("quant_method") == "mxfp4" else 8
        bits = (quantization.get("bits") or usual_bits) + 0.25  # with the scales
    if is_tied and not device.is_gpu():  # vLLM keeps a packed copy of the LM head
        count += table
        unquantized += table
    return (count - unquantized) * bits / 8 + unquantized * itemsize


def _widest_mlp(text: Any) -> int | None:
    ffn: int | list[int] | None = getattr(text, "intermediate_size", None)
    return max(ffn) if isinstance(ffn, list) else ffn  # Gemma 3n has one for each layer


def _divides(text: Any, ffn: int, ranks: int) -> bool:
    """Tell whether vLLM can split a language model's config over this many ranks."""
    heads = getattr(text, "num_attention_heads", None) or 1
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    vocabulary = math.ceil(text.vocab_size / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    widths = [heads, ffn, vocabulary]
    widths += [getattr(text, name, 0) or 0 for name in _OTHER_SPLIT_SIZES]
    kv_heads_fit = kv_heads % ranks == 0 or ranks % kv_heads == 0
    return kv_heads_fit and all(width % ranks == 0 for width in widths)
