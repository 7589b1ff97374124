"""Starts the record of a job, and tells it what a replay will need to know of the trainer."""

from typing import Any

from megarl.build import Job
from megarl.checkpoint.identity import RunIdentity
from megarl.checkpoint.resume import Resume
from megarl.observability.report.runs import read_records
from megarl.observability.run_folder import METRICS, RunFolder
from megarl.policy import Policy
from megarl.record.journal import Journal
from megarl.record.recorder import Recorder
from megarl.utils.secrets import hide_secrets


def start_recording(
    job: Job, policy: Policy, folder: RunFolder, run: RunIdentity, resume: Resume | None
) -> Recorder:
    """Give the policy a journal, and return the recorder of a run whose folder has been opened."""
    config = job.config
    if config.trainer.record.max_gb:
        is_collector = policy.mesh.coordinate.is_collector
        policy.journal = Journal(job.world.rank, is_collector, config.actor.routing_replay)
    folders = {
        key: hide_secrets(str(path))
        for key, path in job.model_folders.items()
        if key.startswith("model.")
    }
    settings = _trainer_settings(job, run)
    recorder = Recorder(job.world, folder.path, config.trainer, policy.journal, settings, folders)
    if folder.writes:
        for line in read_records(folder.path / METRICS):
            recorder.mark(line["step"], line)
        is_new = resume is None or not folder.has_checkpoint(resume.folder)
        start = _start(run, resume) if is_new and policy.journal else None
        recorder.add_start(policy.tokenizer, start)
    return recorder


def _trainer_settings(job: Job, run: RunIdentity) -> dict[str, Any]:
    """Return the keys that decide what the trainer computes, with what `auto` has chosen."""
    sampling = job.prompting.sampling
    prefixes = ("model.", "actor.", "trainer.seed")
    return {key: value for key, value in run.settings.items() if key.startswith(prefixes)} | {
        "model.dtype": run.dtype,
        "model.vision.enabled": bool(job.spec.tower),
        "rollout.temperature": sampling.temperature,
        "rollout.top_k": sampling.top_k,
        "rollout.top_p": sampling.top_p,
    }


def _start(run: RunIdentity, resume: Resume | None) -> dict[str, Any]:
    """Describe the weights that a run begins with: its model's, or another run's checkpoint's."""
    start = {"model": run.model(), "adapter": run.adapter}
    if resume is None:
        return start | {"step": 0, "checkpoint": None}
    return start | {
        "step": resume.manifest.step,
        "checkpoint": str(resume.folder.resolve()),
        "adam_steps": resume.manifest.adam_steps,
    }
