"""Compares the trainer's log-probs with those that the engine gave, for a step or an episode."""

from typing import Any

import numpy as np
import torch

from megarl.formulas.tokens import LossFields
from megarl.record.journal import LossTap
from megarl.record.tokens import token_texts
from megarl.replay.passes import Computed, LoadedStep, as_sequence
from megarl.replay.route import Route
from megarl.trainable import Trainable


def mismatch(trainer: Trainable, step: LoadedStep) -> float | None:
    """Return the mean difference of trainer's and engine's probabilities of a step's fresh tokens.

    At the weights that began the step, this is its `training/fresh_probs_diff_mean`.
    """
    compared = [pair for pair in _first_passes(step) if pair[0].engine_logprobs is not None]
    results = trainer.logprobs([as_sequence(trainer, sequence) for sequence, _ in compared])
    total = 0.0
    count = 0
    for (sequence, outputs), logprobs in zip(compared, results, strict=True):
        assert sequence.engine_logprobs is not None
        mask = sequence.loss_mask
        is_fresh = outputs.fields.get("is_fresh", sequence.versions[mask] == step.number - 1) != 0
        engine = np.exp(sequence.engine_logprobs[mask], dtype=np.float64)
        gaps = np.abs(logprobs.double().exp().numpy()[mask] - engine)
        total += float(gaps[is_fresh].sum())
        count += int(is_fresh.sum())
    totals, counts = zip(*trainer.world.all_gather((total, count)), strict=True)
    return sum(totals) / sum(counts) if sum(counts) else None


def episode_tokens(
    trainer: Trainable, route: Route, step: LoadedStep, episode: tuple[int, int]
) -> list[dict[str, Any]]:
    """Describe each trained token of an episode, at the weights that began its step."""
    own = {each.sequence: each for each in step.sequences if (each.group, each.sample) == episode}
    sequences = list(own.values())
    batch = trainer.shard([as_sequence(trainer, sequence) for sequence in sequences])
    tap = LossTap(_no_loss)
    trainer.forward_backward(batch, tap)
    trainer.engine.optimizer.reduce_gradients()  # and so drops them
    parts = trainer.world.all_gather(tap.outputs(batch, operation=0))
    weights = {id(sequence): outputs.weight for sequence, outputs in _first_passes(step)}
    replayed = {o.index: o for part in parts for o in part if o.owner_rank == trainer.world.rank}

    tokens = []
    for index, outputs in sorted(replayed.items()):
        sequence = sequences[index]
        texts = token_texts(route.run, sequence.tokens)
        engine = sequence.engine_logprobs
        weight = weights.get(id(sequence), np.zeros_like(outputs.logprobs))
        for number, position in enumerate(np.flatnonzero(sequence.loss_mask).tolist()):
            tokens.append(
                {
                    "sequence": sequence.sequence,
                    "position": position,
                    "token": int(sequence.tokens[position]),
                    "text": texts[position],
                    "version": int(sequence.versions[position]),
                    "engine_logprob": None if engine is None else float(engine[position]),
                    "trainer_logprob": float(outputs.logprobs[number]),
                    "entropy": float(outputs.entropy[number]),
                    "weight": float(weight[number]),
                }
            )
    gathered = [token for part in trainer.world.all_gather(tokens) for token in part]
    return sorted(gathered, key=lambda token: (token["sequence"], token["position"]))


def _first_passes(step: LoadedStep) -> list[Computed]:
    """Return each of this rank's sequences of a step once, with the first pass over it."""
    own = set(map(id, step.sequences))
    first: dict[int, Computed] = {}
    for each in (*(each for update in step.updates for each in update.passes), *step.unfinished):
        for pair in each.computed:
            if id(pair[0]) in own:
                first.setdefault(id(pair[0]), pair)
    return list(first.values())


def _no_loss(logprobs: torch.Tensor, fields: LossFields) -> torch.Tensor:
    return 0 * logprobs
