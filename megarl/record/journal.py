"""Notes each pass and optimizer step of the policy as it happens, for the record of a step."""

import functools
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from megarl.record.updates import RecordedSequence, TokenOutputs
from megarl.types import NOT_SAMPLED, Batch, Rollout, Sequence

if TYPE_CHECKING:
    from megarl.formulas.tokens import LossFields, LossFunction

_IN_SEQUENCES = ("rollout_logprobs",)  # fields that a `RecordedSequence` has already


class LossTap:
    """Wraps a loss function, to see its inputs and the gradient that flows back into them."""

    def __init__(self, loss: "LossFunction") -> None:
        self._loss = loss
        self._rows: list[int] = []
        # For each micro-batch, its log-probs and entropy and the gradients of both.
        self._seen: list[dict[str, torch.Tensor]] = []

    def __call__(self, logprobs: torch.Tensor, fields: "LossFields") -> Any:
        seen: dict[str, torch.Tensor] = {}
        for name, tensor in (("logprobs", logprobs), ("entropy", fields.entropy)):
            assert tensor is not None
            seen[name] = tensor.detach().clone()
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(seen.__setitem__, f"d_{name}"))
        self._rows += fields.rows
        self._seen.append(seen)
        return self._loss(logprobs, fields)

    def outputs(self, batch: Batch, operation: int) -> list[TokenOutputs]:
        """Return what the finished pass made of each sequence of this rank's shard, on the host."""
        if not self._rows:
            return []
        parts = []
        for seen in self._seen:
            zeros = torch.zeros_like(seen["logprobs"])
            weights = [-seen.get(name, zeros) for name in ("d_logprobs", "d_entropy")]
            parts.append(torch.stack([seen["logprobs"], seen["entropy"], *weights]))
        table = torch.cat(parts, dim=1).float().cpu().numpy()  # [4, trained_tokens]

        outputs = []
        start = 0
        names = [name for name in batch.fields if name not in _IN_SEQUENCES]
        for row in self._rows:
            info = batch.shard[row]
            logprobs, entropy, weight, entropy_weight = table[:, start : start + info.trained]
            start += info.trained
            fields = {name: batch.fields[name][row].numpy() for name in names}
            key = (operation, info.owner_rank, info.index)
            outputs.append(TokenOutputs(*key, logprobs, entropy, weight, entropy_weight, fields))
        return outputs


@dataclass
class StepNotes:
    """Holds one rank's part of the record of a step's updates."""

    operations: list[dict[str, Any]] = field(default_factory=list)
    sequences: list[RecordedSequence] = field(default_factory=list)
    outputs: list[TokenOutputs] = field(default_factory=list)


class Journal:
    """A journal collects what `Trainable` does with the policy, until the step ends.

    Args:
        is_collector: this rank keeps the outputs of its data-parallel shard.
        keeps_routes: the trainer replays the engine's experts.
    """

    def __init__(self, rank: int, is_collector: bool, keeps_routes: bool) -> None:
        self._rank = rank
        self._is_collector = is_collector
        self._keeps_routes = keeps_routes
        self._notes = StepNotes()
        self._batches: list[Batch] = []
        self._originals: list[Sequence] = []  # of the recorded sequences

    def watching(self, loss: "LossFunction") -> "LossFunction":
        """Return the loss function to use in a pass that `add_pass` will be told of."""
        return LossTap(loss) if self._is_collector else loss

    def add_pass(self, batch: Batch, loss: "LossFunction", is_first: bool, truncates: bool) -> None:
        """Note a finished forward and backward pass, as `RecordedStep.operations` describes it."""
        notes = self._notes
        number = next((n for n, known in enumerate(self._batches) if known is batch), None)
        if number is None:
            number = len(self._batches)
            self._batches.append(batch)
            for index, sequence in batch.own_sequences.items():
                notes.sequences.append(self._copy(sequence, number, index))
                self._originals.append(sequence)
        if isinstance(loss, LossTap):
            notes.outputs += loss.outputs(batch, len(notes.operations))
        notes.operations.append(
            {"kind": "pass", "batch": number, "is_first": is_first, "truncates": truncates}
        )

    def add_optim_step(self, lr: float, grad_norm: float, has_gradients: bool) -> None:
        operation = {"lr": float(lr), "grad_norm": grad_norm, "has_gradients": has_gradients}
        self._notes.operations.append({"kind": "optim_step"} | operation)

    def take(self, rollout: Rollout) -> StepNotes:
        """End a step: give each sequence its episode, and add those that no pass has computed."""
        notes = self._notes
        places: dict[int, dict[str, Any]] = {}  # by the sequence's `id`
        in_episodes = []
        for group in rollout.groups:
            for sample, episode in enumerate(group.episodes):
                for number, sequence in enumerate(episode.sequences):
                    place = {"task": group.task, "row": group.row, "group": group.id}
                    places[id(sequence)] = place | {"sample": sample, "sequence": number}
                    in_episodes.append(sequence)

        uncomputed = {id(sequence): sequence for sequence in in_episodes}
        copies = []
        for recorded, original in zip(notes.sequences, self._originals, strict=True):
            if id(original) in places:
                vars(recorded).update(places[id(original)])
                uncomputed.pop(id(original), None)
            else:
                copies.append(recorded)
        if copies:  # a training loop may build its own sequences from an episode's tokens
            by_tokens = {tuple(sequence.tokens): places[id(sequence)] for sequence in in_episodes}
            for recorded in copies:
                vars(recorded).update(by_tokens.get(tuple(recorded.tokens.tolist()), {}))
        for index, sequence in enumerate(uncomputed.values()):
            notes.sequences.append(self._copy(sequence, None, index))
            vars(notes.sequences[-1]).update(places[id(sequence)])

        for recorded in notes.sequences:
            if not rollout.has_logprobs:
                recorded.engine_logprobs = None
        self._notes = StepNotes()
        self._batches = []
        self._originals = []
        return notes

    def _copy(self, sequence: Sequence, batch: int | None, index: int) -> RecordedSequence:
        tokens = _as_array(sequence.tokens, np.int32)
        versions = _as_array(sequence.versions, np.int32)
        logprobs = _as_array(sequence.logprobs, np.float32)
        if not tokens.shape == versions.shape == logprobs.shape:  # a loop has changed the tokens
            versions = np.full_like(tokens, NOT_SAMPLED)
        routes = None
        if self._keeps_routes and batch is not None and sequence.routes is not None:
            routes = sequence.routes[: len(tokens)].flatten()
        images = [asdict(image) for image in sequence.images]
        return RecordedSequence(
            batch,
            self._rank,
            index,
            tokens,
            _as_array(sequence.loss_mask, np.bool_),
            logprobs if (versions != NOT_SAMPLED).any() else None,
            versions,
            routes,
            images,
        )


def _as_array(values: Any, dtype: type) -> np.ndarray:
    return np.array(values.tolist() if isinstance(values, torch.Tensor) else values, dtype)
