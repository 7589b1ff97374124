"""DeepSeek-V3 (DeepSeek-AI, 2024) has GLM's kind of experts, and multi-head latent attention."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.glm4_moe import Glm4Moe
from megarl.models.families.mappings import (
    ParamMapping,
    ShardKind,
    linear,
    norm,
)
from megarl.models.mixers import Mixer

if TYPE_CHECKING:
    from megarl.models.spec import ModelSpec


def _latent(name: str, down: str, width: str, rank: str, up_width: str) -> tuple[ParamMapping, ...]:
    """Map the weights of a low-rank MLA projection: down projection, norm and up projection."""
    ours = f"self_attention.{name}"
    theirs = f"self_attn.{name}"
    return (
        linear(f"{ours}_down", ShardKind.WHOLE, f"self_attn.{down}", width, "hidden"),
        norm(f"{ours}_norm", f"{theirs}_a_layernorm", rank),
        linear(f"{ours}_up", ShardKind.ROWS, f"{theirs}_b_proj", up_width, rank),
    )


LATENT_QUERY = _latent("q", "q_a_proj", "q_rank", "q_rank", "query_width")
PLAIN_QUERY = (
    linear("self_attention.q_up", ShardKind.ROWS, "self_attn.q_proj", "query_width", "hidden"),
)
KEYS_AND_OUTPUT = (
    *_latent("kv", "kv_a_proj_with_mqa", "kv_down_width", "kv_rank", "kv_up_width"),
    linear(
        "self_attention.linear_proj", ShardKind.COLUMNS, "self_attn.o_proj", "hidden", "value_width"
    ),
)


class LatentAttention(Mixer):
    """Describes multi-head latent attention, whose keys and values come from one narrow latent."""

    module = "megarl.training.mixers.latent_attention:LatentAttention"

    def cache_width(self, spec: "ModelSpec", tensor_parallel: int, on_gpu: bool) -> int:
        if on_gpu:  # vLLM caches only the latent there, whole on each rank
            return spec.size("kv_down_width")
        return super().cache_width(spec, tensor_parallel, on_gpu)

    def engine_arguments(self, on_gpu: bool) -> dict[str, Any]:
        if on_gpu:
            return {}
        # The CPU's rotary kernel is silently wrong for it.
        return {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}


@register
class DeepseekV3(Glm4Moe):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        **Glm4Moe.fixed_settings,
        "attention_bias": False,
        "rope_interleave": True,
    }
    rope_types = ("default", "yarn")
    rotary = "deepseek_v3.DeepseekV3RotaryEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        query = LATENT_QUERY if hf.q_lora_rank else PLAIN_QUERY
        rope = hf.rope_parameters
        stretch = max(rope.get("factor") or 1, 1) if rope["rope_type"] == "yarn" else 1
        sharpening = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(stretch)  # YaRN's
        scale = sharpening**2 / math.sqrt(hf.qk_nope_head_dim + hf.qk_rope_head_dim)
        attention = LayerSpec((*query, *KEYS_AND_OUTPUT), mixer=LatentAttention(), scale=scale)
        return self.with_mlp(hf, index, attention)

    def sizes(self, hf: Any) -> dict[str, int]:
        heads = hf.num_attention_heads
        return super().sizes(hf) | {
            "kv_heads": heads,
            "head_dim": hf.qk_nope_head_dim + hf.qk_rope_head_dim,
            "q_rank": hf.q_lora_rank or 0,
            "kv_rank": hf.kv_lora_rank,
            "kv_down_width": hf.kv_lora_rank + hf.qk_rope_head_dim,
            "kv_up_width": heads * (hf.qk_nope_head_dim + hf.v_head_dim),
            "value_width": heads * hf.v_head_dim,
        }

    def megatron_options(self, hf: Any) -> dict[str, Any]:
        return Family.megatron_options(self, hf)

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        # transformers assumes these, and does not write them.
        return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
