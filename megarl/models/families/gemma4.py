"""Gemma 4 has Gemma 3's norms and windows, and wider heads in its layers with full attention.

E2B and E4B add an embedding for each layer, and their last layers reuse the keys and values of
earlier ones. 26B-A4B has experts beside each dense MLP. `training/gemma4.py` computes all that.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from megarl.models.families.base import Family, LayerSpec, Stacked, register, stacked_gated_mlp
from megarl.models.families.gemma3 import INPUT_NORMS, Gemma3
from megarl.models.families.mappings import (
    OUTPUT_NORMS,
    ParamMapping,
    ShardKind,
    expert,
    gated_mlp,
    linear,
    norm,
)
from megarl.models.mixers import Mixer

if TYPE_CHECKING:
    from megarl.models.spec import ModelSpec

_FULL = "full_attention"


def _whole(megatron: str, source: str, *shape: str) -> ParamMapping:
    """Map a parameter that every rank holds whole, and that LoRA leaves alone."""
    return ParamMapping(megatron, ShardKind.WHOLE, {source: shape})


PER_LAYER_EMBEDDING = (
    ParamMapping(
        "embedding.extension.table.weight",
        ShardKind.VOCAB,
        {"model.embed_tokens_per_layer.weight": ("vocab", "all_layer_inputs")},
    ),
    _whole(
        "embedding.extension.projection.weight",
        "model.per_layer_model_projection.weight",
        "all_layer_inputs",
        "hidden",
    ),
    norm("embedding.extension.norm", "model.per_layer_projection_norm", "layer_input"),
)
LAYER_INPUT = (
    _whole("input_gate.weight", "per_layer_input_gate.weight", "layer_input", "hidden"),
    _whole("input_projection.weight", "per_layer_projection.weight", "hidden", "layer_input"),
    norm("input_output_norm", "post_per_layer_input_norm"),
)
BESIDE_EXPERTS = (
    _whole("mlp.router.weight", "router.proj.weight", "experts", "hidden"),
    _whole("router_norm.weight", "router.scale", "hidden"),
    _whole("expert_scales", "router.per_expert_scale", "experts"),
    norm("dense_output_norm", "post_feedforward_layernorm_1"),
    norm("experts_input_norm", "pre_feedforward_layernorm_2"),
    norm("experts_output_norm", "post_feedforward_layernorm_2"),
)
EXPERT = expert("", gate="gate_proj", up="up_proj", down="down_proj")


@dataclass(frozen=True)
class GemmaAttention(Mixer):
    """Describes the attention of one layer, whose heads need not be those of the others.

    Attributes:
        kind: the layer's entry in `layer_types`, which also starts the names of its sizes.
        projections: which of "q", "k" and "v" it has. Without "v" the values are the keys'
            projection. Without "k" too it borrows both from the layer of its kind that lends.
        lends: whether later layers borrow its keys and values.
    """

    module = "megarl.training.mixers.gemma_attention:GemmaAttention"

    kind: str
    projections: str
    lends: bool

    @property
    def borrows(self) -> bool:
        return "k" not in self.projections

    def head_dim(self, spec: "ModelSpec") -> int:
        return spec.size(f"{self.kind}_head_dim")

    def kv_heads(self, spec: "ModelSpec") -> int:
        return spec.size(f"{self.kind}_kv_heads")

    def lent_width(self, spec: "ModelSpec", tensor_parallel: int) -> int:
        """Return how many numbers of a token's keys and values it lends, on all ranks together."""
        heads = max(self.kv_heads(spec), tensor_parallel)  # ranks that share a head each have it
        return 2 * heads * self.head_dim(spec) if self.lends else 0

    def cache_width(self, spec: "ModelSpec", tensor_parallel: int, on_gpu: bool) -> int:
        return 0 if self.borrows else super().cache_width(spec, tensor_parallel, on_gpu)

    def mappings(self) -> tuple[ParamMapping, ...]:
        """Return the weight mappings of its projections and norms."""
        queries = f"{self.kind}_query_width"
        keys = f"{self.kind}_kv_width"
        dim = f"{self.kind}_head_dim"
        rows = {"q": queries, "k": keys, "v": keys}
        sources = {f"self_attn.{x}_proj.weight": (rows[x], "hidden") for x in self.projections}
        normed = self.projections.removesuffix("v")  # the values' norm has no weight
        name = "self_attention.linear_qkv.weight"
        output = "self_attention.linear_proj"
        return (
            ParamMapping(name, ShardKind.QKV, sources, heads=f"{self.kind}_kv_heads"),
            linear(output, ShardKind.COLUMNS, "self_attn.o_proj", "hidden", queries),
            *(norm(f"self_attention.{x}_layernorm", f"self_attn.{x}_norm", dim) for x in normed),
        )


def _first_borrower(hf: Any) -> int:
    """Return the index of the first layer without keys and values of its own."""
    return int(hf.num_hidden_layers - hf.num_kv_shared_layers)


def _attention(hf: Any, index: int) -> GemmaAttention:
    kind = hf.layer_types[index]
    first = _first_borrower(hf)
    if index >= first:
        return GemmaAttention(kind, "q", lends=False)
    is_last_of_kind = kind not in hf.layer_types[index + 1 : first]
    lends = is_last_of_kind and kind in hf.layer_types[first:]
    return GemmaAttention(kind, "qk" if hf.attention_k_eq_v and kind == _FULL else "qkv", lends)


@register
class Gemma4(Gemma3):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": "vision",  # among an image's tokens, and text has none
    }
    rope_types = ("default", "proportional")
    rotary = "gemma4.Gemma4TextRotaryEmbedding"
    layer_module = "megarl.training.gemma4:Gemma4Layer"
    embedding_module = "megarl.training.gemma4:PerLayerEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        attention = _attention(hf, index)
        is_wide = hf.use_double_wide_mlp and attention.borrows
        width = "double_ffn" if is_wide else "dense_ffn"
        mappings = (*attention.mappings(), *INPUT_NORMS, *OUTPUT_NORMS)
        if hf.hidden_size_per_layer_input:
            mappings += LAYER_INPUT
        if hf.enable_moe_block:
            mappings += (*gated_mlp("mlp.shared_experts", "mlp", width), *BESIDE_EXPERTS)
        else:
            mappings += gated_mlp("mlp", "mlp", width)
        return LayerSpec(
            mappings,
            EXPERT if hf.enable_moe_block else (),
            window=None if attention.kind == _FULL else hf.sliding_window,
            mixer=attention,
            rope=sorted(set(hf.layer_types)).index(attention.kind),
            scale=1.0,
            activation="geglu",
            has_output_norms=True,
            dense_ffn=width,
            buffers={"layer_scalar": (1,)},
        )

    def embedding_mappings(self, hf: Any) -> tuple[ParamMapping, ...]:
        return PER_LAYER_EMBEDDING if hf.hidden_size_per_layer_input else ()

    def passed_on(self, spec: "ModelSpec", layers: int, tensor_parallel: int) -> int:
        if layers == spec.layers:
            return 0
        attentions = (_attention(spec.hf_config, index) for index in range(layers))
        lent = sum(each.lent_width(spec, tensor_parallel) for each in attentions)
        return (spec.layers - layers) * spec.size("layer_input") + lent

    def sizes(self, hf: Any) -> dict[str, int]:
        layer_input = hf.hidden_size_per_layer_input or 0
        sizes = super().sizes(hf.per_layer_config[0]) | {
            "dense_ffn": hf.intermediate_size,
            "double_ffn": 2 * hf.intermediate_size,
            "layer_input": layer_input,
            "all_layer_inputs": hf.num_hidden_layers * layer_input,
        }
        for kind in set(hf.layer_types):
            own = hf.per_layer_config[kind]
            sizes |= {
                f"{kind}_head_dim": own.head_dim,
                f"{kind}_kv_heads": own.num_key_value_heads,
                f"{kind}_query_width": own.num_attention_heads * own.head_dim,
                f"{kind}_kv_width": own.num_key_value_heads * own.head_dim,
            }
        if hf.enable_moe_block:
            sizes |= {
                "ffn": hf.moe_intermediate_size,
                "shared_ffn": hf.intermediate_size,
                "experts": hf.num_experts,
                "experts_per_token": hf.top_k_experts,
            }
        return sizes

    def refusal(self, hf: Any) -> str | None:
        varying = set(hf.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}
        if varying:
            return f"per_layer_config must not set {', '.join(sorted(varying))}"
        layers = zip(hf.layer_types, hf.per_layer_config, strict=True)
        heads = {(kind, own.head_dim, own.num_key_value_heads) for kind, own in layers}
        if len(heads) > len(set(hf.layer_types)):
            return "per_layer_config must give the same heads to all layers of one type"
        if set(hf.layer_types) - set(hf.layer_types[: max(_first_borrower(hf), 0)]):
            return "num_kv_shared_layers must leave a layer of each type its own keys and values"
        if hf.hidden_size_per_layer_input and hf.vocab_size_per_layer_input != hf.vocab_size:
            return "vocab_size_per_layer_input must equal vocab_size"
        expert_sizes = (hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size)
        if hf.enable_moe_block and not all(expert_sizes):
            return "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
        for kind in set(hf.layer_types):
            rope = hf.rope_parameters.get(kind)
            if not rope:
                return f"rope_parameters must have a section {kind}"
            key = "factor" if rope["rope_type"] == "proportional" else "partial_rotary_factor"
            if rope.get(key, 1) != 1:  # only one of transformers and vLLM reads it
                return f"rope_parameters.{kind}.{key} is not supported with this rope_type"
        return None

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return Family.megatron_options(self, hf)  # unlike Gemma 3's, its norms add no 1

    def logit_cap(self, hf: Any) -> float | None:
        cap: float | None = hf.final_logit_softcapping
        return cap

    def stacked(self, name: str) -> Stacked | None:
        return stacked_gated_mlp("experts", name)

    def is_carried(self, hf: Any, name: str) -> bool:
        # The published files have key and value projections also for the layers that borrow.
        layer = re.search(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
        is_unused = bool(layer and int(layer[1]) >= _first_borrower(hf))
        return is_unused or super().is_carried(hf, name)

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        return {
            "use_bidirectional_attention": None,  # or vLLM would ask for kernels that can do it
            "num_experts": hf.num_experts if hf.enable_moe_block else None,  # it reads only this
        }


@register
class Gemma4WithTowers(Gemma4):
    """Supports Gemma 4 as it is published, with towers for images and sound. Only text trains."""

    model_type = "gemma4"
    architecture = "Gemma4ForConditionalGeneration"
    text_architecture = Gemma4.architecture
    prefixes: ClassVar[Mapping[str, str]] = {"model.": "model.language_model."}
    tower_names = tuple(
        f"model.{name}." for name in ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
    )
