"""Finds the checkpoint to go on from, and checks that it belongs to this run."""

import os
from dataclasses import dataclass
from pathlib import Path

from megarl.builder import Job
from megarl.checkpoint.format import Manifest, read_manifest
from megarl.checkpoint.manager import CheckpointManager
from megarl.config import Config
from megarl.config.loading import flatten
from megarl.models.files import WeightReader
from megarl.utils.errors import UserError

# These decide which prompt stands where, and what shape the samples in the pool have.
_ORDER_KEYS = ("trainer.seed", "data.shuffle")
_POOL_KEYS = ("rollout.n", "rollout.calculate_log_probs")


@dataclass(frozen=True)
class Resume:
    folder: Path
    manifest: Manifest


def shelf_of(job: Job) -> CheckpointManager:
    return CheckpointManager(job.output_dir / "checkpoints")


def find_resume(job: Job) -> Resume | None:
    """Rank 0 decides for all."""
    return job.world.all_gather(_find(job) if job.world.rank == 0 else None)[0]


def _find(job: Job) -> Resume | None:
    choice, shelf = job.config.trainer.resume, shelf_of(job)
    shelf.tidy()
    # A restart repeats the first command line, but must not repeat the work done since.
    restarts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    is_restart = any(os.environ.get(name, "0") != "0" for name in restarts)
    found = shelf.newest(job.world.say) if choice == "auto" or is_restart else None
    if found and choice != "auto" and found[1].config["trainer.resume"] != choice:
        found = None  # the first attempt failed before it had set this earlier run aside
    if found is None and choice not in ("auto", "never"):
        folder = Path(choice).expanduser()
        if not folder.is_dir():
            raise UserError(f"trainer.resume must be auto, never or a checkpoint, not {choice!r}")
        found = folder, read_manifest(folder)
    if found is None:
        return None
    resume = Resume(*found)
    _check_belongs(job, resume)
    return resume


def _check_belongs(job: Job, resume: Resume) -> None:
    manifest, config = resume.manifest, flatten(job.config)
    saved = flatten(Config()) | manifest.config  # an older run had a newer key's default
    fixed = (*_ORDER_KEYS, "model.lora.rank") + (_POOL_KEYS if manifest.pool.groups else ())
    fixed += ("model.lora.alpha",) if saved["model.lora.rank"] else ()
    comparisons = {
        "the model (model.path)": (manifest.model, WeightReader(job.spec).fingerprint()),
        "the data (data.train_files, less overlong rows)": (manifest.data, job.prompts.fingerprint),
        **{key: (saved[key], config[key]) for key in fixed},
    }
    for what, (then, now) in comparisons.items():
        if then != now:
            raise UserError(
                f"cannot resume {resume.folder}: {what} has changed from {then} to {now}. Undo "
                "that, or start over with trainer.resume=never or another trainer.output_dir."
            )
    job.world.say(f"resuming from {resume.folder}")
    for key, then in manifest.config.items():
        if config.get(key, then) != then and key != "trainer.resume":
            job.world.say(f"note: {key} has changed from {then} to {config[key]}")
