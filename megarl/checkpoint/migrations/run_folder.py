"""Recognises megarl's own files in an output folder that lacks the ledger which lists them.

Folders from the time of checkpoint format 1 have none, and a copy of a later folder may lack it.
"""

from pathlib import Path
from typing import Any

from megarl.checkpoint.format import MANIFEST, Manifest


def written_entries(
    folder: Path, config: dict[str, Any], results: list[str], logs: list[str]
) -> list[str]:
    """Return the names of the entries in an output folder that megarl must have written.

    Args:
        config: the sections of the folder's config.yaml, if it has one.
        results: every name that a run may write.
        logs: those of them that any run with a checkpoint has written.
    """
    has_checkpoint = any(folder.glob(f"checkpoints/step_*/{MANIFEST}"))
    is_logged = has_checkpoint or (folder / "metrics.jsonl").exists()
    trainer = config.get("trainer", {})
    if is_logged and "timeout_s" in trainer:  # a config that megarl wrote has every key
        asked = {"best": trainer.get("keep_best"), "profiles": trainer.get("profile_steps")}
        asked["record"] = "record" in trainer
        names = [name for name in results if asked.get(name, True)]
        return [name for name in names if (folder / name).exists()]
    return logs if has_checkpoint else []


def ends_its_run(manifest: Manifest, last_logged_step: int) -> bool:
    """Tell whether a checkpoint is of its run's last step, and so holds the exported model."""
    if manifest.step < last_logged_step:
        return False
    steps = manifest.config["trainer.steps"]
    if steps:
        return bool(manifest.step == steps)
    rows = int(manifest.data.split()[0])
    return bool(manifest.pool.trained >= manifest.config["trainer.epochs"] * rows)
