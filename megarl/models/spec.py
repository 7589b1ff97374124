"""Reads a model's architecture from its config.json, and says which parallel layouts it allows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.config.schema.model import VisionConfig
from megarl.models.config_file import check_quantization, parsed_config, stretched_context
from megarl.models.families import (
    EMBEDDING,
    FAMILIES,
    FINAL_NORM,
    HEAD,
    VALUE_HEAD,
    Family,
    LayerSpec,
    ParamMapping,
    Routing,
    ShardKind,
)
from megarl.models.mixers import Mixer
from megarl.models.towers import PREFIX, Tower
from megarl.utils.errors import UserError


class NotInFamily(UserError):
    """No family's file computes a model, but transformers' own class may."""


@dataclass(frozen=True)
class Weight:
    """Describes one Megatron parameter of the whole model, before it is divided among ranks.

    Attributes:
        layer: the index of its decoder layer, or None outside the layers.
        shapes: the full name and the shape of each Hugging Face tensor in it.
        expert: the index of its routed expert, if it belongs to one.
        fused: for a tensor whose rows are several parts, the size of each.
    """

    mapping: ParamMapping
    layer: int | None
    shapes: dict[str, tuple[int, ...]]
    expert: int | None = None
    fused: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def is_towers(self) -> bool:
        return self.mapping.megatron.startswith(PREFIX)

    @property
    def is_before_layers(self) -> bool:
        return self.mapping.megatron.startswith(("embedding.", PREFIX))


@dataclass(frozen=True)
class ModelSpec:
    """Holds a model's sizes and layers, as its family translates them from transformers' config."""

    folder: Path
    hf_config: Any
    family: Family
    layer_specs: tuple[LayerSpec, ...]
    hidden: int
    ffn: int  # the MLP's width; in a model with experts, one expert's
    dense_ffn: int  # the MLP's width in the layers without experts
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int  # the longest sequence
    default_context: int  # that which the config declares; YaRN may stretch it to `context`
    tied: bool  # whether the LM head is the embedding
    experts: int = 0
    experts_per_token: int = 1
    other_sizes: Mapping[str, int] = field(default_factory=dict)  # that only the family knows
    quantization: Mapping[str, Any] | None = None  # of the files, which are dequantised on loading
    lora_rank: int = 0
    lora_alpha: float = 0.0
    lora_experts: bool = False  # the routed experts have adapters too
    lora_start: Path | None = None  # a PEFT adapter that training starts from
    values: int = 0  # the outputs of a critic's value head, which replaces the LM head
    tower: Tower | None = None  # None for a run on text, also if the files have one
    freezes_tower: bool = False
    implementation: str = "megatron"  # or "transformers": whose layers the trainer runs

    def __hash__(self) -> int:
        return hash(self.folder)  # transformers' config has no hash

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        """Read a Hugging Face folder's config.json, and refuse what no family's file computes."""
        file = folder / "config.json"
        raw = parsed_config(file)
        family = _supported_family(raw, file)
        try:
            whole = family.read_config(folder)
        except Exception as error:  # its validators raise many kinds
            raise UserError(f"model.path: transformers refuses {file}: {error}") from None
        hf = whole.text_config if family.text_architecture else whole
        refusal = family.refusal(hf)
        if refusal:
            raise NotInFamily(f"{file}: {refusal.rstrip('.')}.")

        sizes: dict[str, Any] = family.sizes(hf)
        sizes.setdefault("dense_ffn", sizes["ffn"])
        sizes["default_context"] = sizes["context"]
        sizes["context"] = stretched_context(hf, sizes["context"])
        own = {each.name: sizes.pop(each.name) for each in fields(cls) if each.name in sizes}
        layers = tuple(family.layer(hf, index) for index in range(hf.num_hidden_layers))
        return cls(
            folder,
            hf,
            family,
            layers,
            tied=whole.tie_word_embeddings,
            other_sizes=sizes,
            quantization=raw.get("quantization_config"),
            **own,
        )

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def has_experts(self) -> bool:
        """Say whether the model has experts, also if it has no file that would count them."""
        return bool(self.experts)

    @property
    def widest_embedding(self) -> int:
        """Return the most columns of any of the model's tables with a row for each token."""
        further = self.family.embedding_mappings(self.hf_config)
        tables = (self.weight(each) for each in further if each.shard is ShardKind.VOCAB)
        return max([self.hidden, *(shape[1] for each in tables for shape in each.shapes.values())])

    @property
    def expert_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.layer_specs) if layer.expert]

    @property
    def routing(self) -> Routing:
        return self.family.routing(self.hf_config)

    @property
    def mixers(self) -> list[Mixer]:
        """Return the description of each decoder layer's token mixer, such as attention."""
        return [layer.mixer for layer in self.layer_specs]

    @property
    def has_state(self) -> bool:
        """Say whether some layers carry a recurrent state instead of keys and values."""
        return any(mixer.state_size(self) for mixer in self.mixers)

    def size(self, name: str | tuple[str, ...]) -> int:
        """Look up a dimension of the model by name, such as "hidden". A tuple gives a sum."""
        if isinstance(name, tuple):
            return sum(map(self.size, name))
        return self.other_sizes[name] if name in self.other_sizes else int(getattr(self, name))

    def with_value_head(self) -> "ModelSpec":
        """Return this model's description as a critic's, with a value head and no LM head."""
        return replace(self, tied=False, values=1)

    def with_tower(self, options: VisionConfig) -> "ModelSpec":
        """Return this model's description with its vision tower, so that it reads images too."""
        if not self.can_read_images:
            raise UserError(f"model.vision: {self.why_no_images}")
        config = self.family.read_config(self.folder)
        assert self.family.tower
        return replace(self, tower=self.family.tower(self.folder, config, options))

    @property
    def can_read_images(self) -> bool:
        return bool(self.family.tower) and self.implementation == "megatron"

    @property
    def why_no_images(self) -> str:
        """Explain, for an error message, why this run's model cannot read images."""
        if self.family.tower and not self.can_read_images:
            return "model.implementation=transformers trains on text only"
        if self.family.tower:
            return "the model's tower is not loaded. Set model.vision.enabled=true"
        known = ", ".join(sorted(name for name, family in FAMILIES.items() if family.tower))
        return f"a {self.family.model_type} model reads no images here. These do: {known}"

    def with_adapters(self, rank: int, alpha: float) -> "ModelSpec":
        """Return this model's description with LoRA adapters. A LoRA rank of 0 adds none."""
        return replace(self, lora_rank=rank, lora_alpha=alpha)

    def weight(
        self, mapping: ParamMapping, layer: int | None = None, expert: int | None = None
    ) -> Weight:
        """Fill in a weight mapping's full names and its shapes, for one layer and one expert."""
        prefix = "" if layer is None else f"model.layers.{layer}."
        shapes = {
            prefix + name.format(expert): tuple(map(self.size, sizes))
            for name, sizes in mapping.sources.items()
        }
        fused = {
            prefix + name.format(expert): tuple(map(self.size, sizes[0]))
            for name, sizes in mapping.sources.items()
            if isinstance(sizes[0], tuple)
        }
        return Weight(mapping, layer, shapes, expert, fused)

    def is_adapted(self, mapping: ParamMapping) -> bool:
        """Say whether a parameter outside the routed experts gets LoRA adapters.

        In a mixture of experts only attention does: PEFT would take an MLP's names for an expert's.
        """
        is_spared = self.experts and mapping.megatron.startswith("mlp.")
        return bool(self.lora_rank and mapping.adapters() and not is_spared)

    def weights(self) -> Iterator[Weight]:
        """Yield every parameter once, layer by layer. Adapters come before their weight."""
        return iter(self._weights)

    @cached_property
    def _weights(self) -> tuple[Weight, ...]:
        # Cached, since each weight sync walks them twice, and experts make them many thousands.
        return tuple(self._list_weights())

    def _list_weights(self) -> Iterator[Weight]:
        if self.tower:
            for name, shape in self.tower.shapes.items():
                yield Weight(ParamMapping(name, ShardKind.WHOLE, {}), None, {name: shape})
        yield self.weight(EMBEDDING)
        yield from map(self.weight, self.family.embedding_mappings(self.hf_config))
        for index, layer in enumerate(self.layer_specs):
            for mapping in layer.mappings:
                adapters = mapping.adapters() if self.is_adapted(mapping) else ()
                yield from (self.weight(each, index) for each in (*adapters, mapping))
            for expert in range(self.experts):
                for mapping in layer.expert:
                    adapters = mapping.adapters() if self.lora_rank and self.lora_experts else ()
                    yield from (self.weight(each, index, expert) for each in (*adapters, mapping))
        yield self.weight(FINAL_NORM)
        if not self.tied:
            yield self.weight(VALUE_HEAD if self.values else HEAD)

    def is_trained(self, weight: Weight) -> bool:
        is_frozen = self.lora_rank or (self.freezes_tower and weight.is_towers)
        return weight.mapping.is_adapter or not is_frozen

    @property
    def trains_tower(self) -> bool:
        return bool(self.tower) and not (self.freezes_tower or self.lora_rank)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the trained tensors' shapes by Hugging Face name: with LoRA, the adapters."""
        trained = filter(self.is_trained, self.weights())
        return {name: shape for weight in trained for name, shape in weight.shapes.items()}

    def fixed_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of what is read but never trained: choice biases, and buffers."""
        shapes: dict[str, tuple[int, ...]] = {}
        for index, layer in enumerate(self.layer_specs):
            own = dict(layer.buffers)
            if layer.expert and self.routing.choice_bias:
                own[self.routing.choice_bias] = (self.experts,)
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
        return shapes

    @cached_property
    def matrix_elements(self) -> list[tuple[int, int]]:
        """Count the elements of each layer's matrices: outside its routed experts, and in one."""

        def elements(mappings: tuple[ParamMapping, ...]) -> int:
            shapes = [s for mapping in mappings for s in self.weight(mapping).shapes.values()]
            return sum(math.prod(shape) for shape in shapes if len(shape) > 1)

        return [(elements(layer.mappings), elements(layer.expert)) for layer in self.layer_specs]

    def forward_flops(self, tokens: int, attended_pairs: int, logit_tokens: int) -> int:
        """Return the FLOPs of a forward pass's matrix products. A backward pass has twice as many.

        Args:
            attended_pairs: the number of query-key pairs.
            logit_tokens: the tokens that reach the LM head.
        """
        chosen = self.experts_per_token
        layers = 2 * tokens * sum(dense + chosen * expert for dense, expert in self.matrix_elements)
        mixing = sum(mixer.flops(self, tokens, attended_pairs) for mixer in self.mixers)
        head = 2 * logit_tokens * self.hidden * (self.values or self.vocab)
        return layers + mixing + head

    def check_tensor_parallel(self, key: str, size: int) -> None:
        """Refuse a tensor-parallel size that does not divide the model. `key` is what set it."""
        widths = {self.ffn, self.dense_ffn, self.other_sizes.get("shared_ffn", 0)}
        for layer in self.layer_specs:
            widths.update(layer.mixer.split_sizes(self))
            if layer.has_wide_qk_norm:
                widths.add(self.kv_heads)
        kv_heads = {mixer.kv_heads(self) for mixer in self.mixers}

        def fits(ranks: int) -> bool:
            kv_heads_fit = all(heads % ranks == 0 or ranks % heads == 0 for heads in kv_heads)
            return kv_heads_fit and all(width % ranks == 0 for width in widths)

        if not fits(size):
            sizes = ", ".join(str(n) for n in range(1, self.heads + 1) if fits(n))
            raise UserError(
                f"{key}={size} does not fit this model's {self.heads} attention heads, "
                f"{self.kv_heads} key-value heads and MLP width {self.ffn}. Use one of: {sizes}."
            )

    def stage_sizes(self, stages: int) -> list[int]:
        """Return the number of layers on each pipeline stage.

        The first and the last stage also hold the vocabulary, so they get the fewest.
        """
        if stages > self.layers:
            raise UserError(
                f"actor.pipeline_parallel x actor.virtual_pipeline = {stages} stages are more than "
                f"this model's {self.layers} layers"
            )
        each, extra = divmod(self.layers, stages)
        favoured = [*range(1, stages - 1), 0][:extra]
        return [each + 1 if stage in favoured else each for stage in range(stages)]


def _supported_family(raw: dict[str, Any], file: Path) -> Family:
    """Return the family of a config.json, and refuse any setting that it does not support."""

    def refuse(key: str, value: Any, supported: Any) -> UserError:
        return NotInFamily(f"{file}: {key}={value!r} is not supported. Supported: {supported}.")

    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        known = f"{', '.join(sorted(FAMILIES))}. To add a family, see docs/families.md"
        raise refuse("model_type", raw.get("model_type"), known)
    if raw.get("architectures") != [family.architecture]:
        raise refuse("architectures", raw.get("architectures"), family.architecture)

    check_quantization(raw, file)

    text = (raw.get("text_config") or raw) if family.text_architecture else raw
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in by_layer_type or [rope]:
        rope_type = parameters.get("rope_type", parameters.get("type", "default"))
        if rope_type not in family.rope_types:
            raise refuse("rope_type", rope_type, ", ".join(family.rope_types))

    for key, supported in family.fixed_settings.items():
        value = (text | rope).get(key)
        if value not in (None, supported):
            raise refuse(key, value, supported)
    return family
