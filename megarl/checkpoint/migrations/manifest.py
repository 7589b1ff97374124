"""Brings the manifest of an earlier checkpoint format into today's form."""

from typing import Any

from megarl.types import DEFAULT_TASK


def upgraded(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed manifest.json of any format with the fields of the latest one.

    Format 1 only lacks fields that have defaults. Format 3 added tasks and the policy's counters.
    """
    if raw["format"] >= 3:
        return raw
    pool = dict(raw["pool"])
    names = ("cursor", "trained", "dropped", "streaks")
    task = {"name": DEFAULT_TASK} | {name: pool.pop(name, None) for name in names}
    return raw | {"pool": pool | {"tasks": [task]}, "policy": {"version": raw["adam_steps"]}}


def corrections_since(format: int, settings: dict[str, Any]) -> list[str]:
    """List what will be computed differently when a checkpoint of an older format is resumed."""
    if format >= 3:
        return []
    corrections = [
        "this run began with megarl 0.1. From here on a failed or cut-off episode gets no made-up "
        "score of 0 (see reward.unscored), and the math reward is stricter; see CHANGELOG.md"
    ]
    if settings.get("model.lora.adapter"):
        corrections.append("the reference of a KL penalty now includes model.lora.adapter")
    return corrections
