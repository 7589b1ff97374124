"""Defines the policy's and the critic's losses, in the form that `forward_backward` takes.

Each gets a micro-batch's outputs and fields, and returns one loss for each token. All tensors are
[trained_tokens].
"""

from dataclasses import dataclass

from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.config.algorithms import IMPORTANCE_WEIGHTS
from megarl.formulas import objectives
from megarl.formulas.importance_sampling import importance_weights, record_mismatch, rejected
from megarl.formulas.tokens import LossFields


@dataclass(frozen=True)
class PolicyLoss:
    """The policy loss is an importance-weighted objective, less entropy bonus, plus KL penalty.

    It reads the fields `advantages` and `old_logprobs`, and where they apply `rollout_logprobs`,
    `is_fresh`, `ref_logprobs`, `weight_scale` and `penalty_weights`.
    """

    config: AlgorithmConfig
    objective: objectives.Objective

    def __call__(self, logprobs: Tensor, fields: LossFields) -> Tensor:
        config = self.config
        metrics = fields.metrics
        entropy = fields.entropy
        assert entropy is not None
        old = fields[config.old_logprobs_field]
        rollout = fields.get("rollout_logprobs")
        advantages = fields["advantages"]
        loss, is_clipped = self.objective(logprobs, old, advantages, fields.lengths, config)
        metrics.add(pg_clipfrac=is_clipped, ppo_kl=old - logprobs, entropy=entropy)

        if rollout is not None and "old_logprobs" in fields:
            record_mismatch(metrics, fields["old_logprobs"], rollout, fields["is_fresh"].bool())
        target = logprobs.detach() if config.corrects_by_current_policy else old
        if rollout is not None and config.correction in IMPORTANCE_WEIGHTS:
            weights = importance_weights(
                target,
                rollout,
                fields.lengths,
                config.correction,
                config.correction_floor,
                config.correction_cap,
            )
            loss = loss * weights * fields.get("weight_scale", 1)
            metrics.add(importance_weight=weights)
        # The aggregation puts `fields.weights` on the sum, but the other terms may have their own.
        factor = fields.get("penalty_weights", fields.weights) / fields.weights
        if rollout is not None and config.rejection:
            is_rejected = rejected(target, rollout, fields.lengths, config.rejection)
            loss = loss * ~is_rejected
            factor = factor * ~is_rejected
            metrics.add(rejected=is_rejected)
        metrics.add(pg_loss=loss * fields.weights)

        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy * factor
        if config.kl_coef and config.kl_in == "loss":
            reference = fields["ref_logprobs"]
            kl = objectives.kl(logprobs, reference, config.kl_estimator, config.kl_cap) * factor
            loss = loss + config.kl_coef * kl
            metrics.add(kl_loss=kl * fields.weights)
        return loss


@dataclass(frozen=True)
class ValueLoss:
    """The critic's loss pulls its values to the field `returns`, within `clip` of `values`."""

    clip: float

    def __call__(self, values: Tensor, fields: LossFields) -> Tensor:
        old = fields["values"]
        loss, is_clipped = objectives.value_loss(values, old, fields["returns"], self.clip)
        fields.metrics.add(vf_loss=loss * fields.weights, vf_clipfrac=is_clipped)
        return loss
