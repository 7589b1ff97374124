"""A micro-batch's part of the loss. The parts add up over micro-batches and ranks."""

from dataclasses import dataclass

import torch

from megarl.algorithms import importance_sampling, objectives
from megarl.algorithms.tokens import Trained
from megarl.config import Config
from megarl.types import Batch
from megarl.utils.statistics import Tally, tally


def _shares(trained: Trained, batch: Batch, aggregation: str, response_limit: int) -> torch.Tensor:
    """What each token weighs in the loss of the whole optimizer step."""

    def denominator(length: int) -> int:
        return {
            "token-mean": batch.total_tokens,
            "seq-mean-token-sum": batch.total_sequences,
            "seq-mean-token-mean": batch.total_sequences * length,
            "seq-mean-token-sum-norm": batch.total_sequences * response_limit,
        }[aggregation]

    return trained.per_token([1 / denominator(row.sampled) for row in trained.rows])


@dataclass(frozen=True)
class PolicyLoss:
    config: Config
    response_limit: int
    objective: objectives.Objective

    def __call__(self, trained: Trained, batch: Batch) -> tuple[torch.Tensor, Tally]:
        algorithm, log_probs, fields = self.config.algorithm, trained.outputs, trained.fields
        assert trained.entropy is not None
        share = _shares(trained, batch, algorithm.aggregation, self.response_limit)
        advantages = fields.get("advantages")
        if advantages is None:
            advantages = trained.per_token([batch.advantages[row.key] for row in trained.rows])
        correction = self.config.correction
        old = fields["logprobs" if correction == "bypass" else "old_log_probs"]
        per_token, is_clipped = self.objective(
            log_probs, old, advantages, trained.lengths, algorithm
        )
        stats = tally(pg_clipfrac=is_clipped, ppo_kl=old - log_probs, entropy=trained.entropy)

        if "logprobs" in fields and "old_log_probs" in fields:
            fresh_cache = trained.per_token([row.fresh_cache for row in trained.rows]).bool()
            fresh = fresh_cache & (fields["versions"] == batch.version)
            stats |= importance_sampling.compare(fields["old_log_probs"], fields["logprobs"], fresh)
        if correction not in ("none", "bypass"):
            weights = importance_sampling.weights(
                old, fields["logprobs"], trained.lengths, correction, algorithm
            )
            per_token = per_token * weights
            stats |= tally(importance_weight=weights)

        loss = (per_token * share).sum()
        stats |= tally(pg_loss=loss)
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * (trained.entropy * share).sum()
        if algorithm.kl_coef and algorithm.kl_in == "loss":
            kl = objectives.kl(log_probs, fields["ref_log_probs"], self.config.kl_estimator)
            kl = (kl * share).sum()
            loss = loss + algorithm.kl_coef * kl
            stats |= tally(kl_loss=kl)
        return loss, stats


@dataclass(frozen=True)
class ValueLoss:
    config: Config
    response_limit: int

    def __call__(self, trained: Trained, batch: Batch) -> tuple[torch.Tensor, Tally]:
        values, fields = trained.outputs, trained.fields
        per_token, is_clipped = objectives.value_loss(
            values, fields["values"], fields["returns"], self.config.critic.clip_value
        )
        share = _shares(trained, batch, self.config.algorithm.aggregation, self.response_limit)
        loss = (per_token * share).sum()
        return loss, tally(vf_loss=loss, vf_clipfrac=is_clipped)
