"""Holds the model families. Each file maps one Hugging Face architecture to Megatron.

`base.py` has the interface, `mappings.py` the weight mappings that several families share, and
docs/families.md shows how to add a family.
"""

import importlib
import pkgutil

from megarl.models.families.base import FAMILIES, Family, LayerSpec, Routing, Stacked, register
from megarl.models.families.mappings import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    VALUE_HEAD,
    ParamMapping,
    ShardKind,
)

__all__ = [
    "EMBEDDING",
    "FAMILIES",
    "FINAL_NORM",
    "HEAD",
    "VALUE_HEAD",
    "Family",
    "LayerSpec",
    "ParamMapping",
    "Routing",
    "ShardKind",
    "Stacked",
    "register",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
