"""gpt-oss has attention sinks, a window in every other layer, biases, and a clamped SwiGLU."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from megarl.models.families.base import Family, LayerSpec, Stacked, register
from megarl.models.families.mappings import ATTENTION, NORMS, QKV_BIAS, ParamMapping, ShardKind


def _expert_layer(ours: str, theirs: str, outputs: str, inputs: str) -> tuple[ParamMapping, ...]:
    """Map the weight and the bias of one of an expert's two linear layers."""
    ours = "mlp.experts.local_experts.{}." + ours
    theirs = "mlp.experts.{}." + theirs
    return (
        ParamMapping(f"{ours}.weight", ShardKind.EXPERT, {f"{theirs}.weight": (outputs, inputs)}),
        ParamMapping(f"{ours}.bias", ShardKind.EXPERT, {f"{theirs}.bias": (outputs,)}),
    )


EXPERT = (
    *_expert_layer("linear_fc1", "gate_up_proj", "gate_up_width", "hidden"),
    *_expert_layer("linear_fc2", "down_proj", "hidden", "ffn"),
)
LAYER = (
    QKV_BIAS,
    *ATTENTION,
    ParamMapping(
        "self_attention.linear_proj.bias", ShardKind.WHOLE, {"self_attn.o_proj.bias": ("hidden",)}
    ),
    ParamMapping(
        "self_attention.core_attention.sinks", ShardKind.ROWS, {"self_attn.sinks": ("heads",)}
    ),
    *NORMS,
    ParamMapping(
        "mlp.router.weight", ShardKind.WHOLE, {"mlp.router.weight": ("experts", "hidden")}
    ),
    ParamMapping("mlp.router.bias", ShardKind.WHOLE, {"mlp.router.bias": ("experts",)}),
)


@register
class GptOss(Family):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    # vLLM has these numbers built in.
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    }
    rope_types = ("yarn",)
    rotary = "gpt_oss.GptOssRotaryEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        window = None if index % 2 else hf.sliding_window
        return LayerSpec(LAYER, EXPERT, window, has_sinks=True, activation="clamped_swiglu")

    def refusal(self, hf: Any) -> str | None:
        kinds = ("sliding_attention", "full_attention")
        alternates = all(kind == kinds[index % 2] for index, kind in enumerate(hf.layer_types))
        return None if alternates else "layer_types must alternate, as vLLM assumes"

    def sizes(self, hf: Any) -> dict[str, int]:
        return super().sizes(hf) | {
            "gate_up_width": 2 * hf.intermediate_size,
            "experts": hf.num_local_experts,
            "experts_per_token": hf.num_experts_per_tok,
        }

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return super().megatron_options(hf) | {"add_bias_linear": True}

    def stacked(self, name: str) -> Stacked | None:
        *_, projection, kind = name.split(".")
        if kind == "bias":
            return Stacked(f"mlp.experts.{projection}_bias")
        return Stacked(f"mlp.experts.{projection}", is_transposed=True)

    def for_engine(self, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        if ".experts." not in name:
            return name, tensor
        if name.endswith(".bias"):
            return name.replace(".bias", "_bias"), tensor
        return name.removesuffix(".weight"), tensor.T
