"""Phi-3 and Phi-4 are Llama with fused projections, and perhaps a partial RoPE or a window."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import ATTENTION_OUTPUT, DENSE_MLP, NORMS, ShardKind, linear

_QKV = ("query_width", "kv_width", "kv_width")
LAYER = (
    linear("self_attention.linear_qkv", ShardKind.QKV, "self_attn.qkv_proj", _QKV, "hidden"),
    ATTENTION_OUTPUT,
    linear("mlp.linear_fc1", ShardKind.ROWS, "mlp.gate_up_proj", ("ffn", "ffn"), "hidden"),
    DENSE_MLP[1],
    *NORMS,
)


@register
class Phi3(Family):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "lm_head_bias": False,
    }
    rope_types = ("default", "longrope", "su")
    rotary = "phi3.Phi3RotaryEmbedding"

    def layer(self, hf: Any, index: int) -> LayerSpec:
        return LayerSpec(LAYER, window=hf.sliding_window)

    def sizes(self, hf: Any) -> dict[str, int]:
        if hf.rope_parameters["rope_type"] == "default":
            return super().sizes(hf)
        # LongRoPE has other factors past the original context. transformers switches to them in
        # mid-answer, and vLLM uses them everywhere once it may go that far. Below it they agree.
        original_context = hf.rope_parameters["original_max_position_embeddings"]
        return super().sizes(hf) | {"context": original_context}

    def refusal(self, hf: Any) -> str | None:
        rope = hf.rope_parameters
        if rope["rope_type"] == "default":
            return None
        # vLLM and transformers read LongRoPE's factor on cos and sin from different keys.
        original_context = rope["original_max_position_embeddings"]
        stretch = max(hf.max_position_embeddings / original_context, 1)
        by_default = math.sqrt(1 + math.log(stretch) / math.log(original_context))
        in_vllm = rope.get("short_mscale") or by_default
        ((_, in_transformers),) = self.ropes(hf)
        if math.isclose(in_vllm, in_transformers, rel_tol=1e-6):
            return None
        return (
            f"vLLM would scale this LongRoPE by {in_vllm:.6g} (short_mscale), and transformers by "
            f"{in_transformers:.6g} (attention_factor or factor). Set both in model.overrides."
        )
