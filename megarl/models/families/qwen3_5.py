"""Qwen3.5 has gated delta nets, with gated full attention in every fourth layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from megarl.models.families.base import Family, LayerSpec, Stacked, register, stacked_gated_mlp
from megarl.models.families.mappings import (
    ATTENTION_OUTPUT,
    DENSE_MLP,
    NORMS,
    QK_NORMS,
    ParamMapping,
    ShardKind,
    expert,
    gated_mlp,
    linear,
    norm,
    qkv,
    router,
)
from megarl.models.mixers import Mixer, RecurrentMixer
from megarl.models.towers import PREFIX, QwenTower

if TYPE_CHECKING:
    from megarl.models.spec import ModelSpec

_NET = "self_attention"
_QKV = ("linear_key_width", "linear_key_width", "linear_value_width")
_PROJECTIONS: dict[str, str | tuple[str, ...]] = {
    "qkv": _QKV,
    "z": "linear_value_width",
    "b": "linear_value_heads",
    "a": "linear_value_heads",
}
DELTA_NET = (
    ParamMapping(
        f"{_NET}.linear_in.weight",
        ShardKind.ROWS,
        {
            f"linear_attn.in_proj_{name}.weight": (rows, "hidden")
            for name, rows in _PROJECTIONS.items()
        },
    ),
    ParamMapping(
        f"{_NET}.convolution",
        ShardKind.ROWS,
        {"linear_attn.conv1d.weight": (_QKV, "one", "kernel")},
    ),
    ParamMapping(
        f"{_NET}.log_rate", ShardKind.ROWS, {"linear_attn.A_log": ("linear_value_heads",)}
    ),
    ParamMapping(
        f"{_NET}.step_bias", ShardKind.ROWS, {"linear_attn.dt_bias": ("linear_value_heads",)}
    ),
    norm(f"{_NET}.output_norm", "linear_attn.norm", "linear_value_dim"),
    linear(
        f"{_NET}.linear_proj",
        ShardKind.COLUMNS,
        "linear_attn.out_proj",
        "hidden",
        "linear_value_width",
    ),
)
GATED_ATTENTION = (
    qkv("weight", "hidden", queries="gated_query_width"),
    ATTENTION_OUTPUT,
    *QK_NORMS,
)
SHARED_EXPERT = (
    *gated_mlp("mlp.shared_experts", "mlp.shared_expert", "shared_ffn"),
    ParamMapping(
        "mlp.shared_experts.gate_weight",
        ShardKind.WHOLE,
        {"mlp.shared_expert_gate.weight": ("one", "hidden")},
    ),
)


class DeltaNet(RecurrentMixer):
    """Describes the gated delta net, whose state is a matrix [key dim, value dim] for each head."""

    module = "megarl.training.mixers.delta_net:DeltaNet"
    allows_context_parallel = True

    def state_size(self, spec: "ModelSpec") -> int:
        return spec.size("linear_key_dim") * spec.size("linear_value_width")

    def split_sizes(self, spec: "ModelSpec") -> tuple[int, ...]:
        return (spec.size("linear_key_heads"),)

    def heads(self, spec: "ModelSpec") -> int:
        return spec.size("linear_value_heads")  # key heads are repeated where ranks share one

    def exchanged_width(self, spec: "ModelSpec") -> int:
        return 2 * spec.size("linear_key_width") + 2 * spec.size("linear_value_width")

    def flops(self, spec: "ModelSpec", tokens: int, attended_pairs: int) -> int:
        return 6 * tokens * self.state_size(spec)  # the state is read by the key too

    def activation_bytes(self, spec: "ModelSpec", itemsize: int) -> int:
        values = spec.size("linear_value_width")
        if itemsize == 2:  # what flash-linear-attention keeps, which a GPU uses in bfloat16
            return (4 * spec.size("linear_key_width") + 7 * values) * itemsize
        return 30 * 4 * values  # the chunked scan keeps about 30 float32 numbers for each value

    def engine_arguments(self, on_gpu: bool) -> dict[str, Any]:
        # On an H100 vLLM would take FlashInfer's kernel for prefill, which is built at run time.
        prefill = {"gdn_prefill_backend": "triton"} if on_gpu else {}
        return super().engine_arguments(on_gpu) | prefill


class GatedAttention(Mixer):
    """Describes attention whose output passes a sigmoid gate."""

    module = "megarl.training.mixers.gated_attention:GatedAttention"


@register
class Qwen35(Family):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "attn_output_gate": True,
        "mlp_only_layers": [],
    }
    rope_types = ("default", "yarn")
    rotary = "qwen3_5.Qwen3_5TextRotaryEmbedding"  # on text its three axes are one
    engine_dtype = torch.bfloat16

    def layer(self, hf: Any, index: int) -> LayerSpec:
        if hf.layer_types[index] == "linear_attention":
            return LayerSpec((*DELTA_NET, *NORMS, *DENSE_MLP), mixer=DeltaNet())
        return LayerSpec((*GATED_ATTENTION, *NORMS, *DENSE_MLP), mixer=GatedAttention())

    def sizes(self, hf: Any) -> dict[str, int]:
        return super().sizes(hf) | {
            "gated_query_width": 2 * hf.num_attention_heads * hf.head_dim,
            "linear_key_heads": hf.linear_num_key_heads,
            "linear_value_heads": hf.linear_num_value_heads,
            "linear_key_width": hf.linear_num_key_heads * hf.linear_key_head_dim,
            "linear_value_width": hf.linear_num_value_heads * hf.linear_value_head_dim,
            "linear_key_dim": hf.linear_key_head_dim,
            "linear_value_dim": hf.linear_value_head_dim,
            "kernel": hf.linear_conv_kernel_dim,
            "one": 1,
        }

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return super().megatron_options(hf) | {"layernorm_zero_centered_gamma": True}

    def is_carried(self, hf: Any, name: str) -> bool:
        return name.startswith(("mtp.", "model.visual."))  # multi-token prediction, and the tower


@register
class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        dense = super().layer(hf, index)
        mappings = (*dense.mappings[: -len(DENSE_MLP)], router("mlp"), *SHARED_EXPERT)
        return replace(
            dense, mappings=mappings, expert=expert("mlp", "gate_proj", "up_proj", "down_proj")
        )

    def sizes(self, hf: Any) -> dict[str, int]:
        return super().sizes(hf) | {
            "ffn": hf.moe_intermediate_size,
            "shared_ffn": hf.shared_expert_intermediate_size,
            "experts": hf.num_experts,
            "experts_per_token": hf.num_experts_per_tok,
        }

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return super().megatron_options(hf) | {"moe_shared_expert_gate": True}

    def stacked(self, name: str) -> Stacked | None:
        return stacked_gated_mlp("mlp.experts", name)


@register
class Qwen35WithTower(Qwen35):
    """Supports Qwen3.5 as it is published, with the text model behind a vision tower."""

    model_type = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"
    text_architecture = Qwen35.architecture
    prefixes: ClassVar[Mapping[str, str]] = {"model.": "model.language_model.", PREFIX: "model."}
    tower = QwenTower
    tower_names = ("model.visual.",)


@register
class Qwen35MoeWithTower(Qwen35Moe):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    text_architecture = Qwen35Moe.architecture
    prefixes = Qwen35WithTower.prefixes
    tower = QwenTower
    tower_names = ("model.visual.",)
