"""GLM-4.7-Flash has DeepSeek-V3's layers, and a config that lists which of them have experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megarl.models.families.base import register
from megarl.models.families.deepseek_v3 import DeepseekV3


@register
class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    fixed_settings: ClassVar[Mapping[str, Any]] = {
        **DeepseekV3.fixed_settings,
        "partial_rotary_factor": 1.0,
        "index_topk": None,  # vLLM would attend sparsely
    }
    rotary = "glm4_moe_lite.Glm4MoeLiteRotaryEmbedding"

    def dense_layers(self, hf: Any) -> int:
        return sum(kind != "sparse" for kind in hf.mlp_layer_types)

    def refusal(self, hf: Any) -> str | None:
        # transformers reads only the first of these two keys, and vLLM only the second.
        dense = self.dense_layers(hf)
        if "sparse" in hf.mlp_layer_types[:dense]:
            return "mlp_layer_types must list the dense layers first, as vLLM assumes"
        if getattr(hf, "first_k_dense_replace", dense) != dense:
            return (
                f"first_k_dense_replace={hf.first_k_dense_replace} contradicts mlp_layer_types, "
                f"by which transformers makes {dense} layers dense. Give both, and make them agree"
            )
        return super().refusal(hf)

    def engine_settings(self, hf: Any) -> dict[str, Any]:
        return super().engine_settings(hf) | {"first_k_dense_replace": self.dense_layers(hf)}
