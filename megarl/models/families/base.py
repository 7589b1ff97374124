"""The interface of a model family, and the registry of families."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch

from megarl.models.families.mappings import ParamMapping


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer of a model.

    A model's fingerprint in checkpoints follows the order of the mappings, so a released family
    must keep it. Put a bias next to its weight: vLLM holds a module's tensors until it has all.

    Attributes:
        mappings: the layer's parameters, apart from its routed experts.
        expert: the parameters of one routed expert. Without any, the layer's MLP is dense.
        window: how many tokens a query attends to, itself included. None is full attention.
    """

    mappings: tuple[ParamMapping, ...]
    expert: tuple[ParamMapping, ...] = ()
    window: int | None = None


class Family(ABC):
    """Translates one `model_type`. The defaults are Llama's, and `hf` is transformers' config."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # Keys of config.json that change the computation, each with the one value that is supported.
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "use_sliding_window": False,
        "partial_rotary_factor": 1.0,
        "quantization_config": None,
    }
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "llama3", "yarn")

    @abstractmethod
    def layer(self, hf: Any, index: int) -> LayerSpec:
        """The decoder layer with this index, from 0."""

    def sizes(self, hf: Any) -> dict[str, int]:
        """The sizes of `ModelSpec`, and any others that the family's mappings name."""
        return {
            "hidden": hf.hidden_size,
            "ffn": hf.intermediate_size,
            "heads": hf.num_attention_heads,
            "kv_heads": hf.num_key_value_heads,
            "head_dim": getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
            "vocab": hf.vocab_size,
            "context": hf.max_position_embeddings,
        }

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        """Arguments of Megatron's `TransformerConfig`. They override the trainer's own."""
        return {"layernorm_epsilon": hf.rms_norm_eps}

    def rope(self, hf: Any) -> tuple[torch.Tensor, float]:
        """RoPE's inverse frequencies [head_dim / 2], and the factor on its cosines and sines."""
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        rotary = LlamaRotaryEmbedding(hf)
        return rotary.inv_freq.detach(), rotary.attention_scaling

    def replace_modules(self, hf: Any, index: int, submodules: Any, backend: Any) -> Any:
        """Megatron's `TransformerLayerSubmodules` of a layer, for another attention or norm.

        `submodules` is a Llama layer's, and may be changed in place. `backend` is Megatron's spec
        provider, which has the parallel linear layers, so a family need not import Megatron.
        """
        return submodules


FAMILIES: dict[str, Family] = {}
_Class = TypeVar("_Class", bound=type[Family])


def register(family: _Class) -> _Class:
    """A class decorator that makes a family known under its `model_type`."""
    FAMILIES[family.model_type] = family()
    return family
