"""Turns recorded steps back into updates, and computes their passes again."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from megarl.distributed.runtime import failing_together
from megarl.formulas.tokens import LossFields
from megarl.record import updates
from megarl.record.updates import RecordedSequence, RecordedStep, TokenOutputs
from megarl.trainable import Trainable
from megarl.types import PlacedImage, Sequence
from megarl.utils.errors import UserError

Computed = tuple[RecordedSequence, TokenOutputs]


@dataclass(frozen=True)
class Pass:
    """Holds this rank's share of the sequences of one forward and backward pass."""

    computed: list[Computed]
    truncates: bool


@dataclass(frozen=True)
class Update:
    """An update is some passes, and the optimizer step that followed them."""

    passes: list[Pass]
    lr: float
    recorded_grad_norm: float


@dataclass(frozen=True)
class LoadedStep:
    """Holds this rank's share of a step's sequences, and the updates that ended in that step."""

    number: int
    sequences: list[RecordedSequence]
    updates: list[Update]
    unfinished: list[Pass]  # which a training loop has left for a later step's update


def load_step(
    trainer: Trainable, run: Path, step: RecordedStep, unfinished: list[Pass]
) -> LoadedStep:
    """Read a step's record. The ranks share its sequences by the files that hold them.

    Args:
        unfinished: those of the step before.
    """
    world = trainer.world
    own_files = step.files(run, "sequences")[world.rank :: world.size]
    sequences = []
    computed: dict[int, list[Computed]] = {number: [] for number in range(len(step.operations))}
    with failing_together(world):
        try:
            sequences = [each for file in own_files for each in updates.read_sequences(file)]
            by_key = {(each.batch, each.owner_rank, each.index): each for each in sequences}
            for file in step.files(run, "outputs") if sequences else ():
                for outputs in updates.read_outputs(file):
                    batch = step.operations[outputs.operation]["batch"]
                    sequence = by_key.get((batch, outputs.owner_rank, outputs.index))
                    if sequence:
                        computed[outputs.operation].append((sequence, outputs))
        except FileNotFoundError:
            raise UserError(f"the running job has just removed step {step.step}'s record") from None

    finished = []
    passes = list(unfinished)
    for number, operation in enumerate(step.operations):
        if operation["kind"] == "pass":
            if operation["is_first"]:
                passes = []
            in_order = sorted(computed[number], key=lambda c: (c[0].owner_rank, c[0].index))
            passes.append(Pass(in_order, operation["truncates"]))
        elif operation["has_gradients"]:
            finished.append(Update(passes, operation["lr"], operation["grad_norm"]))
            passes = []
    return LoadedStep(step.step, sequences, finished, passes)


def as_sequence(trainer: Trainable, recorded: RecordedSequence) -> Sequence:
    """Rebuild the sequence that the trainer was given, without its fields."""
    sequence = Sequence(recorded.tokens.tolist(), recorded.loss_mask.astype(int).tolist())
    sequence.images = [
        replace(PlacedImage(**image), grid=tuple(image["grid"])) for image in recorded.images
    ]
    if recorded.group is not None and recorded.sample is not None:
        sequence.episode_id = (recorded.group, recorded.sample)
    if recorded.routes is not None:
        spec = trainer.engine.spec
        shape = (-1, len(spec.expert_layers), spec.experts_per_token)
        sequence.routes = recorded.routes.reshape(shape)
    return sequence


def backpropagate(trainer: Trainable, passes: list[Pass]) -> None:
    """Add up the gradients of some passes. The trainer's statistics get `logprob_gap`."""
    for each in passes:
        sequences = []
        for recorded, outputs in each.computed:
            sequence = as_sequence(trainer, recorded)
            for name in ("logprobs", "weight", "entropy_weight"):
                values = np.zeros(len(recorded.tokens), np.float32)
                values[recorded.loss_mask] = getattr(outputs, name)
                sequence.fields[name] = values
            sequences.append(sequence)
        with contextlib.nullcontext() if each.truncates else trainer.without_truncation():
            trainer.forward_backward(sequences, _recorded_loss)


def _recorded_loss(logprobs: torch.Tensor, fields: LossFields) -> torch.Tensor:
    """Return the linear loss that has the recorded one's derivatives, for [trained_tokens]."""
    assert fields.entropy is not None
    fields.metrics.add(logprob_gap=(logprobs - fields["logprobs"]).abs())
    gain = fields["weight"] * logprobs + fields["entropy_weight"] * fields.entropy
    return -gain / fields.weights  # the recorded weights include the aggregation already
