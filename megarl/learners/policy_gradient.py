"""GRPO, DAPO, RLOO, GSPO, CISPO, REINFORCE++ and PPO: they differ in advantage and objective."""

from typing import Any

from megarl.config import CriticConfig
from megarl.formulas.advantages import Advantages
from megarl.formulas.losses import PolicyLoss, ValueLoss
from megarl.formulas.lr_schedule import rate_factor
from megarl.learners.estimator import AdvantageEstimator
from megarl.learners.on_policy import OnPolicyLearner
from megarl.observability import metrics
from megarl.trainable import Trainable
from megarl.types import Batch, Metrics, Rollout


class PolicyGradient(OnPolicyLearner):
    """A PPO-style update, with an optional critic. `on_policy` are the base class's arguments."""

    def __init__(
        self,
        *on_policy: Any,
        estimator: AdvantageEstimator,
        critic: Trainable | None,
        critic_config: CriticConfig,
        skips_zero_advantage: bool,
    ) -> None:
        super().__init__(*on_policy)
        self.estimator, self.skips_zero_advantage = estimator, skips_zero_advantage
        self.critic, self.critic_config = critic, critic_config
        self.idle_steps = critic_config.warmup_steps if critic else 0

    def learn(self, rollout: Rollout, step: int) -> tuple[Advantages, Metrics]:
        advantages, batches = self.prepare(rollout)
        results = metrics.rollout_metrics(rollout) | metrics.reward_metrics(rollout, advantages)
        if self.critic and batches:
            results |= self._update_critic(self.critic, batches, step)
        if step > self.idle_steps:
            self.complete(batches)
            loss = PolicyLoss(self.algorithm, self.objective)
            results |= self.update_actor(batches, loss, step, first_into="old_logprobs")
        return advantages, results

    def prepare(self, rollout: Rollout) -> tuple[Advantages, list[Batch]]:
        """The mini-batches, with every field that must be computed before the weights change."""
        early = self.estimator.from_scores(rollout.summaries)
        self.add_rollout_fields(rollout)
        batches = self.mini_batches(
            rollout, lambda id: not self.skips_zero_advantage or early.advantages[id] != 0
        )
        self.add_old_and_reference_logprobs(batches)
        if self.critic:
            with self.timed("values"):
                for batch in batches:
                    self.critic.forward(batch, into="values")
        return self.estimator.add_to(batches, rollout.summaries, early), batches

    def _update_critic(self, critic: Trainable, batches: list[Batch], step: int) -> Metrics:
        lr = self.critic_config.lr * rate_factor(
            self.critic_config.over(self.actor), step, self.steps
        )
        with self.timed("update_critic"):
            stats = self.optimize(critic, batches, ValueLoss(self.critic_config.clip_value), lr)
        return metrics.update_metrics("critic", stats, len(batches) * self.actor.epochs, lr)
