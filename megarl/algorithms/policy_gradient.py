"""GRPO, DAPO, RLOO, GSPO, CISPO, REINFORCE++ and PPO are presets of one policy gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from megarl.algorithms.base import Needs
from megarl.algorithms.on_policy import OnPolicy
from megarl.config.algorithms import GROUP_ADVANTAGES, LOSSES
from megarl.formulas.lr_schedule import rate_factor
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.config import Config
    from megarl.formulas.advantages import Advantages
    from megarl.policy import Policy
    from megarl.tasks.task import Task
    from megarl.trainable import Trainable
    from megarl.types import Batch, EpisodeSummary, Metrics, Rollout


class PolicyGradient(OnPolicy):
    """The policy gradient makes samples with high rewards more likely, perhaps with a critic."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "grpo": {},
        "dapo": {
            "clip_high": 0.28,
            "clip_dual": 10.0,
            "filter_groups": True,
            "overlong_penalty": 1.0,
        },
        "dr_grpo": {"advantage": "dr_grpo", "aggregation": "seq-mean-token-sum-norm"},
        "rloo": {"advantage": "rloo"},
        "reinforce_pp": {"advantage": "reinforce_pp"},
        "reinforce_pp_baseline": {"advantage": "reinforce_pp_baseline"},
        "gspo": {
            "loss": "gspo",
            "clip_low": 3e-4,
            "clip_high": 4e-4,
            "aggregation": "seq-mean-token-mean",
        },
        "cispo": {"loss": "cispo", "clip_low": 1.0},
        "ppo": {"advantage": "gae"},
    }
    keys = (
        *OnPolicy.keys,
        "algorithm.advantage",
        "algorithm.gamma",
        "algorithm.lam",
        "algorithm.reward_kl_",
        "critic.",
        "actor.skip_zero_advantage",
    )

    @classmethod
    def needs(cls, config: Config) -> Needs:
        settings = config.algorithm
        return Needs(rewards=True, reference=settings.has_reference, critic=settings.has_critic)

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        settings = config.algorithm
        if settings.advantage in GROUP_ADVANTAGES and config.rollout.n < 2:
            raise UserError(
                f"rollout.n must be at least 2: {settings.advantage} compares the samples of one "
                "prompt"
            )
        if settings.reward_kl_coef and settings.kl_in == "reward":
            raise UserError("algorithm.reward_kl_coef and kl_in=reward name one penalty. Drop one.")

    @classmethod
    def check_code(cls, config: Config) -> None:
        from megarl.formulas import custom

        super().check_code(config)
        custom.load_advantage(config.algorithm.advantage)

    @classmethod
    def inactive_keys(cls, config: Config) -> dict[str, str]:
        settings = config.algorithm
        inactive = super().inactive_keys(config)
        if not settings.has_critic:
            for key in ("algorithm.lam", *(f"critic.{name}" for name in vars(config.critic))):
                inactive[key] = "algorithm.advantage=gae"
        if not settings.has_token_advantages:
            inactive["algorithm.gamma"] = "algorithm.advantage=gae or reinforce_pp"
        if not settings.reward_kl_coef:
            inactive["algorithm.reward_kl_estimator"] = "algorithm.reward_kl_coef"
        if not _rewards_decide_the_gradient(config):
            inactive["actor.skip_zero_advantage"] = "a loss in which such samples have no gradient"
        return inactive

    @classmethod
    def skips_zero_advantage(cls, config: Config) -> bool:
        """Tell whether the trainer skips samples whose advantage is 0, which changes no result."""
        return config.actor.skip_zero_advantage and _rewards_decide_the_gradient(config)

    def __init__(self, config: Config, policy: Policy, tasks: list[Task], steps: int) -> None:
        from megarl.algorithms.estimator import AdvantageEstimator
        from megarl.config import task_configs
        from megarl.formulas import custom

        super().__init__(config, policy, tasks, steps)
        if self.settings.has_critic:
            self.critic = policy.add_model(policy.spec.with_value_head())
            self.idle_steps = config.critic.warmup_steps
        lowest_tasks = {
            name for name, own in task_configs(config).items() if own.reward.unscored == "lowest"
        }
        function = custom.load_advantage(self.settings.advantage)
        self.estimator = AdvantageEstimator(
            policy.mesh, self.settings, self.is_trained, lowest_tasks, function
        )

    def step(self, rollout: Rollout, step: int) -> Metrics:
        from megarl.algorithms.metrics import advantage_metrics

        result, batches = self.prepare(rollout)
        for id, episode in rollout.episodes.items():
            episode.reward = result.rewards.get(id)  # now with any KL penalty
            episode.advantage = result.advantages.get(id, 0.0)
        metrics = advantage_metrics(result)
        if self.critic and batches:
            metrics |= self.update_critic(self.critic, batches, step)
        if step > self.idle_steps:
            metrics |= self.update_policy(rollout, batches, step)
        return metrics

    def prepare(self, rollout: Rollout) -> tuple[Advantages, list[Batch]]:
        """Compute a step's advantages, and build mini-batches with old log-probs and any values."""
        result = self.estimator.from_rewards(rollout.summaries)
        may_skip = self.skips_zero_advantage(self.config)

        def has_gradient(summary: EpisodeSummary) -> bool:
            return not may_skip or result.advantages[summary.id] != 0

        self.add_rollout_fields(rollout)
        batches = self.mini_batches(rollout, has_gradient, self.settings.reads_whole_episodes)
        self.add_old_and_reference_logprobs(batches)
        if self.critic:
            with self.policy.timed("values"):
                for batch in batches:
                    self.critic.forward(batch, into="values")
        self.estimator.add_to(batches, rollout.summaries, result)
        return result, batches

    def update_critic(self, critic: Trainable, batches: list[Batch], step: int) -> Metrics:
        """Fit the critic's values to the returns, on the same mini-batches as the policy."""
        from megarl.algorithms.metrics import update_metrics
        from megarl.formulas.losses import ValueLoss

        actor = self.config.actor
        settings = self.config.critic
        lr = settings.lr * rate_factor(settings.over(actor), step, self.steps)
        with self.policy.timed("update_critic"):
            self.optimize(critic, batches, ValueLoss(settings.clip_value), lr)
        return update_metrics("critic", critic.take_stats(), len(batches) * actor.epochs, lr)


def _rewards_decide_the_gradient(config: Config) -> bool:
    """Tell whether the rewards alone show which samples have no gradient, before a forward pass."""
    settings = config.algorithm
    has_other_terms = (
        settings.kl_coef
        or settings.entropy_coef
        or config.actor.moe_balance_coef
        or config.actor.moe_z_coef
    )
    needs_forward_pass = (
        settings.has_token_advantages or settings.has_kl_in_reward or settings.corrects_whole_step
    )
    return settings.loss in LOSSES and not has_other_terms and not needs_forward_pass
