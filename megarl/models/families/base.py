"""Defines the interface of a model family, and keeps the registry of families."""

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

import torch

from megarl.models.families.mappings import ParamMapping
from megarl.models.mixers import Mixer
from megarl.models.towers import Tower

if TYPE_CHECKING:
    from megarl.models.fallback.pieces import Piece
    from megarl.models.spec import ModelSpec


@dataclass(frozen=True)
class LayerSpec:
    """Describes one decoder layer of a model.

    A model's fingerprint in checkpoints follows the order of the mappings, so a released family
    must keep it. Put a bias next to its weight: vLLM holds a module's tensors until it has all.

    Attributes:
        mappings: the layer's parameters, apart from its routed experts.
        expert: the parameters of one routed expert. Without any, the layer's MLP is dense.
        window: how many tokens a query attends to, itself included. None is full attention.
        mixer: how its tokens see earlier ones. By default that is grouped-query attention.
        rope: which of `Family.ropes` it uses.
        scale: on the attention's logits. None is 1 / sqrt(head_dim).
        has_sinks: each head has a learned logit that takes attention and gives no value.
        has_wide_qk_norm: queries and keys are normalised across all heads.
        activation: of the MLP and the experts.
        has_input_norms, has_output_norms: before and after attention and the MLP.
        residual_scale: on what those two add to the residual stream.
        dense_ffn: the name of its dense MLP's width.
        buffers: the shapes of tensors that are read but never trained, named as in the files.
    """

    mappings: tuple[ParamMapping, ...]
    expert: tuple[ParamMapping, ...] = ()
    window: int | None = None
    mixer: Mixer = field(default_factory=Mixer)
    rope: int = 0
    scale: float | None = None
    has_sinks: bool = False
    has_wide_qk_norm: bool = False
    activation: Literal["swiglu", "geglu", "clamped_swiglu"] = "swiglu"
    has_input_norms: bool = True
    has_output_norms: bool = False
    residual_scale: float = 1.0
    dense_ffn: str = "dense_ffn"
    buffers: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Routing:
    """Says how the router of a mixture of experts chooses experts and weighs their outputs.

    Attributes:
        scores: from the logits, by "softmax" or "sigmoid".
        normalises: the chosen experts' scores are divided by their sum.
        scale: and then multiplied by this.
        groups, chosen_groups: experts come only from the groups with the best two scores.
        choice_bias: the name of a fixed tensor [experts] that shifts the choice, not the weights.
    """

    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    choice_bias: str | None = None


class Stacked(NamedTuple):
    """Locates one MoE expert's weight in a stored tensor that stacks all experts of a layer."""

    name: str
    part: int = 0  # which of `parts` equal ranges of its rows
    parts: int = 1
    is_transposed: bool = False
    is_told_by_shape: bool = False  # a stack is not transposed if its shape fits as it is


def stacked_gated_mlp(block: str, name: str) -> Stacked:
    """Locate an expert's projection in the stacks `gate_up_proj` and `down_proj` of a module."""
    projection = name.split(".")[-2]
    if projection == "down_proj":
        return Stacked(f"{block}.down_proj")
    return Stacked(f"{block}.gate_up_proj", ("gate_proj", "up_proj").index(projection), 2)


class Family(ABC):
    """Translates one `model_type` of transformers into layers, sizes and weight mappings.

    The defaults are Llama's. In every method, `hf` is transformers' config of the text model.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    known_as: ClassVar[str | None] = None  # its `model_type` in transformers, if that differs
    # Keys of config.json that change the computation, each with the one value that is supported.
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "use_sliding_window": False,
        "partial_rotary_factor": 1.0,
    }
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3", "yarn")
    rotary: ClassVar[str] = "llama.LlamaRotaryEmbedding"  # transformers' module and class
    # With a vision tower: the text model's architecture, and how its tensors' names start in files.
    text_architecture: ClassVar[str | None] = None
    prefixes: ClassVar[Mapping[str, str]] = {}
    tower: ClassVar[type[Tower] | None] = None  # if megarl can show it images
    tower_names: ClassVar[tuple[str, ...]] = ()  # how that tower's tensors' names start in files
    engine_dtype: ClassVar[torch.dtype | None] = None  # if vLLM's kernels take no other
    embedding_name: ClassVar[str] = "model.embed_tokens.weight"
    head_name: ClassVar[str] = "lm_head.weight"
    input_major: ClassVar[Collection[str]] = ()  # adapted weights that are [inputs, outputs]
    # As "package.module:Class": a decoder layer in place of Megatron's, and the module that
    # computes `embedding_mappings`. Its output follows the embeddings as further columns.
    layer_module: ClassVar[str | None] = None
    embedding_module: ClassVar[str | None] = None

    @abstractmethod
    def layer(self, hf: Any, index: int) -> LayerSpec:
        """Describe the decoder layer with this index, which counts from 0."""

    def embedding_mappings(self, hf: Any) -> tuple[ParamMapping, ...]:
        """Return the parameters of `embedding_module`, whose name is `embedding.extension`."""
        return ()

    def passed_on(self, spec: "ModelSpec", layers: int, tensor_parallel: int) -> int:
        """Return how many columns follow the hidden states after the first `layers` layers."""
        return 0

    def read_config(self, folder: Path) -> Any:
        """Return transformers' config of the whole model. No code from the folder runs."""
        from transformers import AutoConfig

        if not self.known_as:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        settings = json.loads((folder / "config.json").read_bytes())
        return AutoConfig.for_model(**settings | {"model_type": self.known_as})

    def sizes(self, hf: Any) -> dict[str, int]:
        """Return the model's dimensions by name, for `ModelSpec` and the weight mappings."""
        return {
            "hidden": hf.hidden_size,
            "ffn": getattr(hf, "intermediate_size", None) or hf.moe_intermediate_size,
            "heads": hf.num_attention_heads,
            "kv_heads": hf.num_key_value_heads,
            "head_dim": getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
            "vocab": hf.vocab_size,
            "context": hf.max_position_embeddings,
        }

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        """Return arguments of Megatron's `TransformerConfig`, which override the trainer's own."""
        return {"layernorm_epsilon": hf.rms_norm_eps}

    def refusal(self, hf: Any) -> str | None:
        """Return why a model cannot be trained, for reasons that `fixed_settings` misses."""
        return None

    def scales(self, hf: Any) -> tuple[float, float]:
        """Return the factor on the model's embeddings, and the divisor of its logits."""
        return 1.0, 1.0

    def logit_cap(self, hf: Any) -> float | None:
        """Return c if each logit becomes c * tanh(logit / c), before the divisor of `scales`."""
        return None

    def routing(self, hf: Any) -> Routing:
        """Return the rule by which the model's routers choose and weigh experts."""
        return Routing()

    def stacked(self, name: str) -> Stacked | None:
        """Locate an expert's tensor, if the model's files stack all experts in one tensor.

        Args:
            name: the tensor's name, with `{}` in place of the expert's number.
        """
        return None

    def is_carried(self, hf: Any, name: str) -> bool:
        """Say whether a file's tensor takes no part in training, and is exported unchanged."""
        return name.startswith(self.tower_names)

    def may_carry(self, hf: Any) -> bool:
        """Say whether the files of a model with this config may have tensors that are carried."""
        return type(self).is_carried is not Family.is_carried or bool(self.tower)

    def is_redundant(self, name: str) -> bool:
        """Say whether a file's tensor follows from the config, and so is left out of the export."""
        return name.endswith("rotary_emb.inv_freq")

    def container(self, name: str) -> "tuple[Piece, tuple[int, ...]] | None":
        """Locate a tensor in a larger one that files may hold instead, and give its shape."""
        return None

    def in_memory(self, name: str) -> str:
        """Give a LoRA matrix the name of its layer in transformers' model, which PEFT uses."""
        return name

    def renamed(self, name: str) -> str:
        """Translate a tensor's name in an older model file to the name that it has today."""
        return name

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        """Return entries of config.json that vLLM must see, whatever the file says."""
        return {}

    def for_engine(self, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Give a tensor the name and shape under which vLLM's model reloads it."""
        return name, tensor

    def ropes(self, hf: Any) -> list[tuple[torch.Tensor, float]]:
        """Return each RoPE's inverse frequencies [rotated dims / 2] and factor on cos and sin."""
        rotary = self._rotary(hf)
        return [(rotary.inv_freq.detach(), rotary.attention_scaling)]

    def rope_axes(self, hf: Any) -> torch.Tensor:
        """Return which position each dim of M-RoPE follows: 0 is time, 1 the row, 2 the column."""
        rotary = self._rotary(hf)
        numbers = torch.arange(3)[:, None].repeat(1, len(rotary.inv_freq))
        axes: torch.Tensor = rotary.recomposition_frequencies(numbers)
        return axes

    def _rotary(self, hf: Any) -> Any:
        module, name = self.rotary.split(".")
        source = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
        return getattr(source, name)(hf)


FAMILIES: dict[str, Family] = {}
_Class = TypeVar("_Class", bound=type[Family])


def register(family: _Class) -> _Class:
    """Register a model family under its Hugging Face `model_type`. Use it as a class decorator."""
    FAMILIES[family.model_type] = family()
    return family
