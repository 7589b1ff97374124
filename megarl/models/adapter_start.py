"""Reads and checks the PEFT adapter that `model.lora.adapter` names.

The policy must start as exactly the model that PEFT makes of the folder. So whatever would make
PEFT compute anything but W + alpha / rank * B A in the layers that megarl adapts is refused, by the
name of its setting in adapter_config.json.
"""

import json
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from megarl.config.schema.model import LoraConfig
from megarl.models.adapter_export import CONFIG_FILE, PEFT_PREFIX, WEIGHTS_FILE, module_kind
from megarl.models.spec import ModelSpec
from megarl.models.storage import stored_name
from megarl.utils.errors import UserError

# Any other switch, list or section that is set selects a variant of LoRA, such as `use_dora`, or
# adds to it, such as `modules_to_save`. PEFT gains new ones with most releases.
_PLAIN_SETTINGS = frozenset(
    {
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "use_rslora",
        "auto_mapping",
        "inference_mode",
        "ensure_weight_tying",
        "fan_in_fan_out",
        "megatron_config",
        "runtime_config",
        # These only say how the matrices were initialised, which is checked apart.
        "init_lora_weights",
        "astra_config",
        "corda_config",
        "eva_config",
        "loftq_config",
        "lora_ga_config",
    }
)
# The others, such as PiSSA and OLoRA, also change the frozen weights or the forward pass.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica")
# How a text model's layers are named, by the class and the version of transformers that held it.
_TEXT_LAYERS = re.compile(r"^(model\.)?(language_model\.|text_model\.)?(model\.)?layers\.")


def settled(lora: LoraConfig) -> LoraConfig:
    """Return LoRA's settings with `rank`, `alpha` and `experts` read from `model.lora.adapter`.

    Without that key they are returned as they are.
    """
    if not lora.adapter:
        return lora
    folder = Path(lora.adapter).expanduser()
    try:
        settings = json.loads((folder / CONFIG_FILE).read_bytes())
        _refuse_variants(settings, folder / CONFIG_FILE)
        rank = int(settings["r"])
        alpha = float(settings["lora_alpha"])
        names = list(_read_tensors(folder))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(
            f"model.lora.adapter: {lora.adapter} is not a folder with PEFT's {CONFIG_FILE} and "
            f"{WEIGHTS_FILE}: {error}"
        ) from None
    if settings.get("use_rslora"):  # which divides by the rank's square root
        alpha *= math.sqrt(rank)
    for key, found in {"rank": rank, "alpha": alpha}.items():
        given = getattr(lora, key)
        if given not in (found, getattr(LoraConfig(), key)):
            raise UserError(
                f"model.lora.{key}={given}, but the adapter's is {found}. Drop the key."
            )
    has_experts = any(".experts." in name for name in names)
    return replace(lora, rank=rank, alpha=alpha, experts=lora.experts or has_experts)


def check(spec: ModelSpec, say: Callable[[str], None]) -> None:
    """Refuse a `model.lora.adapter` that does not fit the model, and name the layers it lacks."""
    if not spec.lora_start:
        return
    left_out = _shapes_in_files(spec).keys() - load(spec).keys()
    if left_out:
        kinds = ", ".join(sorted({module_kind(name) for name in left_out}))
        say(f"note: model.lora.adapter leaves out some {kinds}; they get new adapters")


def load(spec: ModelSpec) -> dict[str, torch.Tensor]:
    """Return the LoRA matrices of `model.lora.adapter`, named as the model's files name layers.

    The result is empty if that key is unset.
    """
    if not spec.lora_start:
        return {}
    expected = _shapes_in_files(spec)
    tensors = _read_tensors(spec.lora_start)
    own_names = {spec.family.in_memory(name): name for name in spec.tensor_shapes()}
    matrices = {}
    for name, tensor in tensors.items():
        place = stored_name(spec, own_names.get(name) or _TEXT_LAYERS.sub("model.layers.", name))
        if place not in expected:
            _require_no_effect(name, tensors)
        elif tensor.shape != expected[place]:
            raise UserError(
                f"model.lora.adapter has {name} of shape {tuple(tensor.shape)}, but the model "
                f"needs {expected[place]}. Set model.path to the adapter's base_model_name_or_path."
            )
        else:
            matrices[place] = tensor
    if not matrices:
        raise UserError(
            f"model.lora.adapter: the target_modules of {spec.lora_start} match no layer that "
            "megarl adapts in model.path"
        )
    return matrices


def fingerprint(spec: ModelSpec) -> str | None:
    """Return a checksum of the matrices of `model.lora.adapter`, or None if that key is unset.

    The adapter is the KL reference, so a resumed run needs the one that it began with.
    """
    if not spec.lora_start:
        return None
    checksum = 0
    for _, matrix in sorted(load(spec).items()):
        checksum = zlib.crc32(matrix.float().numpy().tobytes(), checksum)
    return f"checksum {checksum:08x}"


def _refuse_variants(settings: dict[str, Any], file: Path) -> None:
    """Raise a UserError if the settings of an adapter_config.json describe more than plain LoRA."""
    merge_it = "Merge the adapter with PEFT's merge_and_unload, and give the result as model.path."
    if settings.get("peft_type", "LORA") != "LORA":
        raise UserError(
            f"model.lora.adapter: peft_type={settings['peft_type']} in {file} is not supported. "
            f"{merge_it}"
        )
    initialisation = settings.get("init_lora_weights", True)
    if initialisation not in _PLAIN_INITIALISATIONS:
        raise UserError(
            f"model.lora.adapter: init_lora_weights={initialisation} in {file} is not supported, "
            f"since such an adapter is no plain addition to the model's weights. {merge_it}"
        )
    variants = [
        key
        for key, value in settings.items()
        if value and isinstance(value, bool | list | dict) and key not in _PLAIN_SETTINGS
    ]
    if variants:
        raise UserError(
            f"model.lora.adapter: {file} sets {', '.join(variants)}, which is not supported. "
            f"{merge_it}"
        )


def _require_no_effect(name: str, tensors: dict[str, torch.Tensor]) -> None:
    """Refuse a PEFT adapter's tensor that fits no adapted layer, unless dropping it is harmless.

    It is harmless if B is zero, as in a vision tower that PEFT adapted but that saw no image.
    """
    lora_b = tensors.get(name.replace(".lora_A.", ".lora_B."))
    if ".lora_" in name and name.endswith(".weight") and lora_b is not None and not lora_b.any():
        return
    setting = "bias" if name.endswith(".bias") else "target_modules"
    raise UserError(
        f"model.lora.adapter: its setting {setting} covers {name}, for which the model has no "
        "place: megarl adapts the weights of the text model's attention, dense MLPs and routed "
        "experts. Check model.path, or merge the adapter with PEFT's merge_and_unload and give "
        "the result as model.path."
    )


def _shapes_in_files(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    return {stored_name(spec, name): shape for name, shape in spec.tensor_shapes().items()}


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    tensors = load_file(folder / WEIGHTS_FILE)
    return {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in tensors.items()}
