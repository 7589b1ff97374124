"""The built-in loss functions. They have the form that `Policy.forward_backward` takes from anyone:
from log-probs and fields to one loss for each token, all [trained_tokens].
"""

from dataclasses import dataclass

from torch import Tensor

from megarl.algorithms import objectives
from megarl.algorithms.importance_sampling import importance_weights, record_mismatch
from megarl.algorithms.tokens import LossFields
from megarl.config import AlgorithmConfig
from megarl.config.algorithms import IMPORTANCE_WEIGHTS


@dataclass(frozen=True)
class PolicyLoss:
    """The objective times the importance weight, less the entropy bonus, plus the KL penalty.

    It reads the fields `advantages` and `old_logprobs`, and where they apply `rollout_logprobs`,
    `is_fresh` and `ref_logprobs`.
    """

    config: AlgorithmConfig
    objective: objectives.Objective

    def advantages(self, fields: LossFields, old_logprobs: Tensor) -> Tensor:
        return fields["advantages"]

    def __call__(self, logprobs: Tensor, fields: LossFields) -> Tensor:
        config, metrics, entropy = self.config, fields.metrics, fields.entropy
        assert entropy is not None
        old, rollout = fields[config.old_logprobs_field], fields.get("rollout_logprobs")
        advantages = self.advantages(fields, old)
        loss, is_clipped = self.objective(logprobs, old, advantages, fields.lengths, config)
        metrics.add(pg_clipfrac=is_clipped, ppo_kl=old - logprobs, entropy=entropy)

        if rollout is not None and "old_logprobs" in fields:
            record_mismatch(metrics, fields["old_logprobs"], rollout, fields["is_fresh"].bool())
        if rollout is not None and config.correction in IMPORTANCE_WEIGHTS:
            bounds = config.correction_floor, config.correction_cap
            weights = importance_weights(old, rollout, fields.lengths, config.correction, *bounds)
            loss = loss * weights
            metrics.add(importance_weight=weights)
        metrics.add(pg_loss=loss * fields.weights)

        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy
        if config.kl_coef and config.kl_in == "loss":
            kl = objectives.kl(logprobs, fields["ref_logprobs"], config.kl_estimator)
            loss = loss + config.kl_coef * kl
            metrics.add(kl_loss=kl * fields.weights)
        return loss


class DistillationLoss(PolicyLoss):
    """On-policy distillation (Agarwal et al., 2024), as a policy gradient.

    A token's advantage is log q - log pi_old, for the teacher q: minus a one-sample estimate of
    the reverse KL. It reads `teacher_logprobs` in place of `advantages`.
    """

    def advantages(self, fields: LossFields, old_logprobs: Tensor) -> Tensor:
        return fields["teacher_logprobs"] - old_logprobs


def sft_loss(logprobs: Tensor, fields: LossFields) -> Tensor:
    """Supervised fine-tuning's cross-entropy, -log pi."""
    assert fields.entropy is not None
    fields.metrics.add(sft_loss=-logprobs * fields.weights, entropy=fields.entropy)
    return -logprobs


@dataclass(frozen=True)
class ValueLoss:
    """The critic's loss. It reads the fields `values` (before the step) and `returns`."""

    clip: float

    def __call__(self, values: Tensor, fields: LossFields) -> Tensor:
        old, returns = fields["values"], fields["returns"]
        loss, is_clipped = objectives.value_loss(values, old, returns, self.clip)
        fields.metrics.add(vf_loss=loss * fields.weights, vf_clipfrac=is_clipped)
        return loss
