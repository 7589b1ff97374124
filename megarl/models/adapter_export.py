"""Writes trained LoRA adapters as a folder that PEFT loads."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from megarl.models.export import drafted
from megarl.models.spec import ModelSpec
from megarl.models.storage import NamedTensors, stacks, stored_name
from megarl.utils.errors import UserError

# PEFT's file names, and what it puts before each tensor's name.
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def why_no_adapter(spec: ModelSpec) -> str | None:
    """Say why no PEFT adapter can hold this trained model, or return None if one can."""
    if not spec.lora_rank:
        return "the model is trained without model.lora.rank"
    if spec.lora_experts and stacks(spec):
        return (
            f"PEFT would ignore the adapters that model.lora.experts puts on the experts of a "
            f"{spec.family.model_type} model, and so load another model. The merged model has them"
        )
    return None


def write_adapter(folder: Path, spec: ModelSpec, base_model: str, tensors: NamedTensors) -> None:
    """Write the LoRA matrices of a model into a new folder, in PEFT's format.

    Args:
        folder: is replaced once the new one is complete.
        spec: the model with its adapters.
        base_model: the run's `model.path`, from which PEFT's auto classes load the frozen weights.
        tensors: the unmerged model. All but the adapters are skipped.
    """
    reason = why_no_adapter(spec)
    if reason:
        raise UserError(f"there can be no PEFT adapter: {reason}.")
    matrices = {
        peft_name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in tensors
        if ".lora_" in name
        for peft_name in _peft_names(spec, name)
    }
    base_folder = Path(base_model).expanduser()
    if base_folder.is_dir():  # so that the adapter loads from any working directory
        base_model = str(base_folder.absolute())
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": spec.lora_rank,
        "lora_alpha": spec.lora_alpha,
        "target_modules": sorted({module_kind(name) for name in matrices}),
    }
    if spec.family.input_major:  # GPT-2's Conv1D
        config["fan_in_fan_out"] = True
    if spec.family.tower_names:  # the tower's layers have the same names as the text model's
        towers = "|".join(re.escape(name) for name in spec.family.tower_names)
        config["exclude_modules"] = f"({towers}).*"
    with drafted(folder) as draft:
        save_file(matrices, draft / WEIGHTS_FILE, metadata={"format": "pt"})
        (draft / CONFIG_FILE).write_text(json.dumps(config, indent=2))


def module_kind(matrix_name: str) -> str:
    """Return the kind of layer that a LoRA matrix adapts: `q_proj` for `q_proj.lora_A.weight`."""
    return matrix_name.split(".")[-3]


def _peft_names(spec: ModelSpec, name: str) -> set[str]:
    """Return every name under which PEFT may look for one of LoRA's matrices.

    transformers loads Qwen3.5 with its vision tower or, as a causal LM, without it, and the layers
    then have other names. PEFT skips names that its model lacks, so the file gets both.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = spec.family.in_memory(name)
    names = {PEFT_PREFIX + stored_name(spec, name)}
    causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(spec.family.model_type)
    if causal_lm and causal_lm == spec.family.text_architecture:
        names.add(PEFT_PREFIX + name)
    return names
