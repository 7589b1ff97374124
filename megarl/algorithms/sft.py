"""Supervised fine-tuning trains on the assistant's turns of each row, and starts no engine."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, ClassVar

from megarl.algorithms.base import Algorithm, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from megarl.config import Config
    from megarl.formulas.tokens import LossFields
    from megarl.tasks.task import Task
    from megarl.trainable import Trainable
    from megarl.types import EpisodeId, Metrics, Rollout


class SupervisedFineTuning(Algorithm):
    """Supervised fine-tuning (SFT) minimizes the cross-entropy of demonstrated answers."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {"sft": {}}
    keys = ("algorithm.aggregation",)
    validation_losses = ("sft_loss",)

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(rows="demonstrations")

    def step(self, rollout: Rollout, step: int) -> Metrics:
        metrics = self.update_actor(self.mini_batches(rollout), sft_loss, step)
        metrics["actor/sft_loss"] = metrics["actor/loss"]
        return metrics

    def validate_rows(self, task: Task) -> Metrics:
        from megarl.algorithms.batches import read_validation, source_finder
        from megarl.observability.metrics import token_means

        losses: dict[EpisodeId, float] = {}
        summaries = []
        for part in read_validation(task, self.policy.world, self.episodes_of):
            losses |= {id: -total for id, total in weighted_logprobs(self.policy, part).items()}
            summaries += part.summaries
        return token_means("sft_loss", losses, summaries, source_finder(task))


def sft_loss(logprobs: Tensor, fields: LossFields) -> Tensor:
    """Return each token's cross-entropy, -log pi, times the weight of its message."""
    assert fields.entropy is not None
    fields.metrics.add(entropy=fields.entropy)
    return -fields["weight"] * logprobs


def weighted_logprobs(model: Trainable, rollout: Rollout) -> dict[EpisodeId, float]:
    """Sum each demonstration's log-probs times their weights, and give all ranks every sum."""
    from megarl.algorithms.batches import from_all_ranks, owned_sequences

    sequences = owned_sequences(rollout, rollout.episodes)
    sums: dict[EpisodeId, float] = defaultdict(float)
    for sequence, logprobs in zip(sequences, model.logprobs(sequences), strict=True):
        assert sequence.episode_id is not None
        weights = logprobs.new_tensor(sequence.fields["weight"])
        sums[sequence.episode_id] += (weights * logprobs).double().sum().item()
    return from_all_ranks(sums, model.world)
