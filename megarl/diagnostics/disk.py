"""Estimates the disk that a run's checkpoints and its record will take, for `megarl doctor`."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from megarl.diagnostics.doctor import Finding
from megarl.distributed.device import GIB
from megarl.planning.shape import JobShape
from megarl.record.retention import STEPS_KEPT_FOR_READING
from megarl.record.unusual import FIRST_STEPS

_CHECKPOINT_BYTES = 12  # for a parameter: its master weight and Adam's two moments
# The record's sizes after compression.
_EPISODE_BYTES = 40
_TOKEN_BYTES = 3
_NUMBER_BYTES = 4


def disk(job: JobShape, steps: int) -> Iterator[Finding]:
    """Give the most that a run keeps at once, if all answers run to their limit, and the room."""
    trainer = job.config.trainer
    saves = math.ceil(steps / trainer.save_every) if trainer.save_every else 0
    held = trainer.record.unusual_steps if trainer.record.max_gb else 0
    if trainer.save_every < FIRST_STEPS:  # then a mark among the first steps holds one too
        held *= 2
    # A new checkpoint is written before the oldest goes.
    count = min(trainer.keep_checkpoints + held + 1, saves) if trainer.keep_checkpoints else saves
    shapes = (shape for spec in job.trained for shape in spec.tensor_shapes().values())
    checkpoint = _CHECKPOINT_BYTES * sum(map(math.prod, shapes))

    episodes = job.config.data.batch_size * job.answers_per_group
    step = episodes * _sequence_bytes(job)
    kept_steps = steps
    if trainer.save_every and trainer.keep_checkpoints:
        intervals = trainer.keep_checkpoints + held
        kept_steps = min(intervals * trainer.save_every + STEPS_KEPT_FOR_READING, steps)
    wanted = kept_steps * step + steps * episodes * _EPISODE_BYTES
    record = min(wanted, trainer.record.max_gb * GIB)

    folder = Path(trainer.output_dir).expanduser().absolute()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    total = count * checkpoint + record
    text = (
        f"disk: up to {total / GIB:.3g} GiB, of {free / GIB:.0f} that are free: {count} "
        f"checkpoints of {checkpoint / GIB:.3g} GiB"
    )
    if trainer.record.max_gb:
        text += (
            f", and {record / GIB:.3g} for the record, which takes {step / GIB:.2g} for each of "
            f"{kept_steps} steps"
        )
    if total > free:
        yield Finding("warn", f"{text}. Lower trainer.keep_checkpoints or trainer.record.max_gb.")
    elif 0 < record < min(trainer.save_every or steps, steps) * step:
        advice = "Raise trainer.record.max_gb or save more often, or some steps cannot be replayed."
        yield Finding("warn", f"{text}. {advice}")
    else:
        yield Finding("ok", text)


def _sequence_bytes(job: JobShape) -> int:
    """Return the record's bytes for a sequence of the greatest length."""
    algorithm = job.config.algorithm
    numbers = 4  # for a token in each pass: log-prob, old log-prob, entropy and weight
    if algorithm.has_reference:
        numbers += 1
    if algorithm.has_critic:
        numbers += 3  # value, return and advantage
    trained = _NUMBER_BYTES * (1 + numbers * job.config.actor.epochs)  # with the engine's log-prob
    any_token = _TOKEN_BYTES
    if job.config.actor.routing_replay:
        any_token += len(job.actor.expert_layers) * job.actor.experts_per_token
    return job.longest * any_token + (job.longest - job.prompt_tokens) * trained
