"""Writes a run's trained model into its folder, with LoRA also as an adapter for PEFT."""

from pathlib import Path

from megarl.models.adapter_export import why_no_adapter
from megarl.models.spec import ModelSpec
from megarl.observability.run_folder import RunFolder
from megarl.policy import Policy


def adapter_notes(spec: ModelSpec) -> list[str]:
    """Return a note for the run's start if it trains adapters that PEFT could not load."""
    reason = why_no_adapter(spec)
    return [f"there will be no adapter/: {reason}"] if spec.lora_rank and reason else []


def export_final_model(policy: Policy, folder: RunFolder, step: int) -> Path:
    """Export the model to `hf/` and any LoRA adapter to `adapter/`, and return the model's path."""
    with folder.exporting("hf", step) as model:
        policy.save_pretrained(model)
    if not why_no_adapter(policy.engine.spec):
        with folder.exporting("adapter", step) as target:
            policy.save_adapter(target)
    return model


def save_with_adapter(policy: Policy, target: Path) -> None:
    """Write the merged model into a folder, and any LoRA adapter into `adapter/` inside it."""
    policy.save_pretrained(target)
    if not why_no_adapter(policy.engine.spec):
        # Beside the merged weights, transformers would apply the adapter a second time.
        policy.save_adapter(target / "adapter")
