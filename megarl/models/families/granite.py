"""Granite is Llama with scales on the embeddings, the attention, the residuals and the logits."""

from typing import Any, ClassVar

from megarl.models.families.base import Family, LayerSpec, register
from megarl.models.families.mappings import (
    ATTENTION,
    DENSE_MLP,
    NORMS,
    ParamMapping,
    ShardKind,
    linear,
)

FUSED_MLP = (
    linear("mlp.linear_fc1", ShardKind.ROWS, "shared_mlp.input_linear", ("ffn", "ffn"), "hidden"),
    linear("mlp.linear_fc2", ShardKind.COLUMNS, "shared_mlp.output_linear", "hidden", "ffn"),
)


@register
class Granite(Family):
    model_type = "granite"
    architecture = "GraniteForCausalLM"
    mlp: ClassVar[tuple[ParamMapping, ...]] = DENSE_MLP

    def layer(self, hf: Any, index: int) -> LayerSpec:
        mappings = (*ATTENTION, *self.mlp, *NORMS)
        return LayerSpec(
            mappings, scale=hf.attention_multiplier, residual_scale=hf.residual_multiplier
        )

    def scales(self, hf: Any) -> tuple[float, float]:
        return hf.embedding_multiplier, hf.logits_scaling


@register
class GraniteHybrid(Granite):
    """Supports those models of Granite 4 that have neither Mamba layers nor experts."""

    model_type = "granitemoehybrid"
    architecture = "GraniteMoeHybridForCausalLM"
    mlp = FUSED_MLP

    def sizes(self, hf: Any) -> dict[str, int]:
        return super().sizes(hf) | {"ffn": hf.shared_intermediate_size}

    def refusal(self, hf: Any) -> str | None:
        only_attends = all(kind in ("attention", "full_attention") for kind in hf.layer_types)
        if hf.num_local_experts or not only_attends:
            return "Mamba layers (layer_types) and experts (num_local_experts) are not supported"
        if hf.position_embedding_type != "rope":
            return "position_embedding_type must be rope"
        return None
