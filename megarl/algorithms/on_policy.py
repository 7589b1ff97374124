"""Defines the PPO-style update that policy gradient and on-policy distillation share."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from megarl.algorithms.base import Algorithm
from megarl.config.algorithms import IMPORTANCE_WEIGHTS, LOSSES, REJECTION_RULES
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.config import Config
    from megarl.policy import Policy
    from megarl.tasks.task import Task
    from megarl.types import Batch, Metrics, Rollout


class OnPolicy(Algorithm):
    """An on-policy algorithm gives sampled tokens advantages, and minimizes a PPO-style loss.

    A step calls `add_rollout_fields`, `mini_batches`, `add_old_and_reference_logprobs` and
    `update_policy`, in that order. By the last of them, each batch has an `advantages` field.
    """

    keys: ClassVar[tuple[str, ...]] = (
        "algorithm.loss",
        "algorithm.clip_",
        "algorithm.aggregation",
        "algorithm.penalty_aggregation",
        "algorithm.entropy_coef",
        "algorithm.kl_",
        "algorithm.correction",
        "algorithm.rejection",
    )

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        settings = config.resolved_algorithm
        is_masking = settings.correction.endswith("_mask")
        if is_masking and settings.correction_floor >= settings.correction_cap:
            raise UserError("algorithm.correction_floor must be below algorithm.correction_cap")
        if settings.correction != "none" and not config.rollout.calculate_log_probs:
            raise UserError(
                "algorithm.correction, which is on by default with rollout.partial.mode, "
                "needs rollout.calculate_log_probs=true. Set that, or algorithm.correction=none."
            )
        if settings.correction_normalize and settings.correction not in IMPORTANCE_WEIGHTS:
            raise UserError(
                "algorithm.correction_normalize needs weights. Set algorithm.correction."
            )
        for rule, bounds in settings.rejection.items():
            _check_rejection_rule(rule, bounds)
        if settings.rejection and not config.rollout.calculate_log_probs:
            raise UserError("algorithm.rejection needs rollout.calculate_log_probs=true")

    @classmethod
    def check_code(cls, config: Config) -> None:
        from megarl.formulas import custom

        custom.load_objective(config.algorithm.loss)

    @classmethod
    def inactive_keys(cls, config: Config) -> dict[str, str]:
        settings = config.resolved_algorithm
        inactive = super().inactive_keys(config)
        if settings.loss not in LOSSES or settings.loss == "reinforce":
            inactive["algorithm.clip_low"] = "a built-in algorithm.loss that clips"
            inactive["algorithm.clip_high"] = "a built-in algorithm.loss that clips"
        if settings.loss != "clipped":
            inactive["algorithm.clip_dual"] = "algorithm.loss=clipped"
        if not settings.kl_coef:
            inactive["algorithm.kl_in"] = "algorithm.kl_coef"
            inactive["algorithm.kl_estimator"] = "algorithm.kl_coef"
        if not settings.has_reference:
            inactive["algorithm.kl_cap"] = "a KL penalty"
        if not (settings.entropy_coef or settings.kl_coef):
            inactive["algorithm.penalty_aggregation"] = "algorithm.entropy_coef or kl_coef"
        if settings.correction not in IMPORTANCE_WEIGHTS:
            inactive["algorithm.correction_cap"] = "importance weights"
        if not settings.correction.endswith("_mask"):
            inactive["algorithm.correction_floor"] = "a masking correction"
        return inactive

    def __init__(self, config: Config, policy: Policy, tasks: list[Task], steps: int) -> None:
        from megarl.formulas import custom
        from megarl.formulas.losses import PolicyLoss

        super().__init__(config, policy, tasks, steps)
        self.loss = PolicyLoss(self.settings, custom.load_objective(self.settings.loss))
        self.reference = policy.add_reference() if self.needs(config).reference else None

    def add_rollout_fields(self, rollout: Rollout) -> None:
        """Store the engine's log-probs as fields, for importance weights and mismatch metrics."""
        import numpy as np

        if not rollout.has_logprobs:
            return
        for episode in rollout.episodes.values():
            has_fresh_cache = episode.cache_version == rollout.version
            for sequence in episode.sequences:
                is_fresh = np.equal(sequence.versions, rollout.version) & has_fresh_cache
                sequence.fields.update(rollout_logprobs=sequence.logprobs, is_fresh=is_fresh)

    def add_old_and_reference_logprobs(self, batches: list[Batch]) -> None:
        """Store the log-probs of the policy before this step's updates, and of the reference."""
        if self.settings.has_kl_in_reward or self.settings.corrects_whole_step:
            needing_old = batches
        elif self.settings.correction == "bypass":
            needing_old = []
        else:  # the first batch gets them from its training pass, whose weights are still old
            needing_old = batches[1:]
        if needing_old:
            with self.policy.timed("old_log_prob"):
                for batch in needing_old:
                    self.policy.forward(batch, into="old_logprobs")
        if self.reference:
            with self.policy.timed("ref"):
                for batch in batches:
                    self.reference.forward(batch, into="ref_logprobs")

    def update_policy(self, rollout: Rollout, batches: list[Batch], step: int) -> Metrics:
        """Minimize the policy loss on batches that have their advantages and old log-probs."""
        from megarl.algorithms.corrections import add_batch_terms

        if not batches and any(summary.sampled for summary in rollout.summaries):
            return {"actor/grad_norm": 0.0}  # every episode is masked
        add_batch_terms(batches, self.settings, self.policy.mesh, self.policy.response_limit)
        return self.update_actor(batches, self.loss, step, first_into="old_logprobs")


def _check_rejection_rule(rule: str, bounds: object) -> None:
    key = f"algorithm.rejection.{rule}"
    if rule not in REJECTION_RULES:
        raise UserError(f"{key}: the rules are {', '.join(REJECTION_RULES)}")
    needs_range = rule.endswith("k1")
    match bounds:
        case [int() | float() as low, int() | float() as high] if needs_range:
            is_valid = 0 <= low < high
        case int() | float() if not needs_range and not isinstance(bounds, bool):
            is_valid = bounds > 0
        case _:
            is_valid = False
    if not is_valid:
        form = "[low,high] with 0 <= low < high" if needs_range else "a number above 0"
        raise UserError(f"{key} must be {form}, not {bounds!r}")
