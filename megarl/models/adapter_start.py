"""`model.lora.adapter`: reads and checks a PEFT adapter that training starts from."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from megarl.config.schema.model import LoraConfig
from megarl.models.spec import ModelSpec
from megarl.models.storage import stored_name
from megarl.utils.errors import UserError

_PREFIX, _FILE = "base_model.model.", "adapter_model.safetensors"
_OTHER_METHODS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def settled(lora: LoraConfig) -> LoraConfig:
    """With the rank, alpha and reach of its adapter, if it names one."""
    if not lora.adapter:
        return lora
    file = Path(lora.adapter).expanduser() / "adapter_config.json"
    try:
        config = json.loads(file.read_bytes())
        rank, alpha = int(config["r"]), float(config["lora_alpha"])
        names = list(_shapes(file.parent))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UserError(
            f"model.lora.adapter: {lora.adapter} is not a folder with PEFT's {file.name} and "
            f"{_FILE}: {error}"
        ) from None
    if other := next(filter(config.get, _OTHER_METHODS), None):
        raise UserError(f"model.lora.adapter: {other} in {file} is not supported")
    alpha *= rank**0.5 if config.get("use_rslora") else 1
    for key, found in {"rank": rank, "alpha": alpha}.items():
        if (given := getattr(lora, key)) not in (found, getattr(LoraConfig(), key)):
            raise UserError(
                f"model.lora.{key}={given}, but the adapter's is {found}. Drop the key."
            )
    has_experts = any(".experts." in name for name in names)
    return replace(lora, rank=rank, alpha=alpha, experts=lora.experts or has_experts)


def check(spec: ModelSpec, say: Callable[[str], None]) -> None:
    """That each of the adapter's tensors has a place in the model."""
    if not spec.lora_start:
        return
    found = _shapes(spec.lora_start)
    expected = {stored_name(spec, name): shape for name, shape in spec.tensor_shapes().items()}
    for name, shape in found.items():
        if expected.get(name) != shape:
            needed = f"needs {expected[name]}" if name in expected else "has no place for it"
            raise UserError(f"model.lora.adapter has {name} of shape {shape}; the model {needed}")
    if new := sorted({name.split(".")[-3] for name in expected.keys() - found.keys()}):
        say(f"note: model.lora.adapter leaves out some {', '.join(new)}; they get new adapters")


def read(folder: Path, name: str) -> torch.Tensor | None:
    with safe_open(folder / _FILE, framework="pt") as file:
        try:
            tensor: torch.Tensor = file.get_tensor(_PREFIX + name)
        except SafetensorError:  # the adapter leaves this layer out
            return None
        return tensor


def _shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(folder / _FILE, framework="pt") as file:
        names = file.keys()
        return {n.removeprefix(_PREFIX): tuple(file.get_slice(n).get_shape()) for n in names}
