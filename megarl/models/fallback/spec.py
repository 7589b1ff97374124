"""Lists the tensors of a model type that has no file, from its `DerivedFamily`."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.models.config_file import check_quantization, stretched_context
from megarl.models.fallback import classes
from megarl.models.fallback.derived import DerivedFamily
from megarl.models.families import VALUE_HEAD, ParamMapping, ShardKind
from megarl.models.spec import ModelSpec, Weight


class DerivedSpec(ModelSpec):
    """Describes a model whose tensors are listed by its `DerivedFamily`, and never divided."""

    family: DerivedFamily

    @classmethod
    def derive(cls, file: Path, raw: dict[str, Any]) -> "DerivedSpec":
        """Describe the model of a config.json, whose parsed contents are `raw`."""
        check_quantization(raw, file)
        family = DerivedFamily(classes.read_config(file, raw.get("model_type")))
        hf = family.hf
        sizes: dict[str, Any] = family.sizes(hf)
        declared = sizes.pop("context")
        return cls(
            file.parent,
            hf,
            family,
            tuple(family.layer(hf, index) for index in range(len(family.layers))),
            dense_ffn=sizes["ffn"],
            context=stretched_context(hf, declared),
            default_context=declared,
            tied=family.is_tied,
            quantization=raw.get("quantization_config"),
            implementation="transformers",
            **sizes,
        )

    @property
    def has_experts(self) -> bool:
        return self.family.has_experts

    def _list_weights(self) -> Iterator[Weight]:
        family = self.family
        for name, piece in family.pieces.items():
            if name in family.fixed or (self.values and family.is_of_head(piece)):
                continue
            shapes: dict[str, tuple[int, ...]] = {}
            if self.lora_rank and name in family.adapted:
                outputs, inputs = piece.shape[::-1] if name in family.input_major else piece.shape
                module = name.removesuffix("weight")
                shapes[f"{module}lora_A.weight"] = (self.lora_rank, inputs)
                shapes[f"{module}lora_B.weight"] = (outputs, self.lora_rank)
            shapes[name] = piece.shape
            for each, shape in shapes.items():
                mapping = ParamMapping(each, ShardKind.WHOLE, {})
                yield Weight(mapping, family.layer_of(piece), {each: shape})
        if self.values:
            yield self.weight(VALUE_HEAD)

    def fixed_shapes(self) -> dict[str, tuple[int, ...]]:
        pieces = self.family.pieces
        return {name: piece.shape for name, piece in pieces.items() if name in self.family.fixed}

    @cached_property
    def matrix_elements(self) -> list[tuple[int, int]]:
        return [(elements, 0) for elements in self.family.active_elements]
