"""A model's shape, read from its config.json, and the layouts that it allows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megarl.models.families import (
    EMBEDDING,
    FAMILIES,
    FINAL_NORM,
    HEAD,
    VALUE_HEAD,
    Family,
    ParamMapping,
)
from megarl.utils.errors import UserError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings that change the computation, and the one value of each that the trainer computes.
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


@dataclass(frozen=True)
class Weight:
    """One Megatron parameter of the whole model, and the Hugging Face tensors in it."""

    link: ParamMapping
    layer: int | None
    shapes: dict[str, tuple[int, ...]]
    expert: int | None = None


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    hf_config: Any
    family: Family
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    tied: bool
    experts: int = 0
    experts_per_token: int = 1
    lora_rank: int = 0
    lora_alpha: float = 0.0
    values: int = 0  # a critic has these outputs, in place of the vocabulary's

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        file = folder / "config.json"
        try:
            raw = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"model.path: cannot read {file}: {error}") from None
        family = _supported_family(raw, file)
        from transformers import AutoConfig  # slow, so not before the quick checks

        try:
            hf = AutoConfig.from_pretrained(folder)
        except Exception as error:  # its validators raise many kinds
            raise UserError(f"model.path: transformers refuses {file}: {error}") from None
        sizes = {ours: getattr(hf, theirs) for ours, theirs in family.sizes.items()}
        return cls(
            folder,
            hf,
            family,
            layers=hf.num_hidden_layers,
            hidden=hf.hidden_size,
            ffn=sizes.get("ffn", hf.intermediate_size),
            heads=hf.num_attention_heads,
            kv_heads=hf.num_key_value_heads,
            head_dim=getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
            vocab=hf.vocab_size,
            # Within the window, sliding attention is plain attention.
            context=min(filter(None, (hf.max_position_embeddings, sizes.get("window")))),
            tied=hf.tie_word_embeddings,
            experts=sizes.get("experts", 0),
            experts_per_token=hf.num_experts_per_tok if family.expert else 1,
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def with_value_head(self) -> "ModelSpec":
        return replace(self, tied=False, values=1)

    def with_adapters(self, rank: int, alpha: float) -> "ModelSpec":
        return replace(self, lora_rank=rank, lora_alpha=alpha)

    def weight(
        self, link: ParamMapping, layer: int | None = None, expert: int | None = None
    ) -> Weight:
        prefix = "" if layer is None else f"model.layers.{layer}."
        shapes = {
            prefix + name.format(expert): tuple(getattr(self, size) for size in sizes)
            for name, sizes in link.sources.items()
        }
        return Weight(link, layer, shapes, expert)

    def weights(self) -> Iterator[Weight]:
        """Every parameter once, in the order of the forward pass."""
        yield self.weight(EMBEDDING)
        for layer in range(self.layers):
            for link in self.family.layer:
                adapters = link.adapters() if self.lora_rank else ()
                yield from (self.weight(each, layer) for each in (*adapters, link))
            for expert in range(self.experts):
                yield from (self.weight(link, layer, expert) for link in self.family.expert)
        yield self.weight(FINAL_NORM)
        if not self.tied:
            yield self.weight(VALUE_HEAD if self.values else HEAD)

    def is_trained(self, weight: Weight) -> bool:
        return weight.link.is_adapter or not self.lora_rank

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the model itself, or if it has adapters, of those."""
        trained = filter(self.is_trained, self.weights())
        return {name: shape for weight in trained for name, shape in weight.shapes.items()}

    def forward_flops(self, tokens: int, attended_pairs: int, logit_tokens: int) -> int:
        """The matrix products of a forward pass. A backward pass has twice as many."""
        mlp = 3 * self.ffn * self.experts_per_token + self.experts
        per_token = self.hidden * (2 * self.query_width + 2 * self.kv_width + mlp)
        per_layer = tokens * per_token + 2 * attended_pairs * self.query_width
        return 2 * (
            self.layers * per_layer + logit_tokens * self.hidden * (self.values or self.vocab)
        )

    def rope(self) -> tuple[torch.Tensor, float]:
        """The rotary frequencies and the factor on their cosines and sines."""
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        rotary = LlamaRotaryEmbedding(self.hf_config)
        return rotary.inv_freq.detach(), rotary.attention_scaling

    def check_tensor_parallel(self, key: str, size: int) -> None:
        def fits(n: int) -> bool:
            kv_fit = self.kv_heads % n == 0 or n % self.kv_heads == 0
            widths = (self.heads, self.ffn, self.query_width + 2 * self.kv_width)
            return kv_fit and all(width % n == 0 for width in widths)

        if not fits(size):
            sizes = ", ".join(str(n) for n in range(1, self.heads + 1) if fits(n))
            raise UserError(
                f"{key}={size} does not fit this model's {self.heads} attention heads, "
                f"{self.kv_heads} key-value heads and MLP width {self.ffn}. Use one of: {sizes}."
            )

    def stage_sizes(self, stages: int) -> list[int]:
        """Layers per pipeline stage. The ends, which also hold the vocabulary, get the fewest."""
        if stages > self.layers:
            raise UserError(
                f"actor.pipeline_parallel x actor.virtual_pipeline = {stages} stages are more than "
                f"this model's {self.layers} layers"
            )
        each, extra = divmod(self.layers, stages)
        favoured = [*range(1, stages - 1), 0][:extra]
        return [each + (stage in favoured) for stage in range(stages)]


def _supported_family(raw: dict[str, Any], file: Path) -> Family:
    def refuse(key: str, value: Any, supported: Any) -> UserError:
        return UserError(f"{file}: {key}={value!r} is not supported. Supported: {supported}.")

    family = FAMILIES.get(raw.get("model_type", ""))
    if family is None:
        raise refuse("model_type", raw.get("model_type"), ", ".join(FAMILIES))
    if raw.get("architectures") != [family.architecture]:
        raise refuse("architectures", raw.get("architectures"), family.architecture)
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise refuse("rope_type", rope_type, ", ".join(ROPE_TYPES))
    for key, supported in _SUPPORTED.items():
        if (value := (raw | rope).get(key)) not in (None, supported):
            raise refuse(key, value, supported)
    return family
