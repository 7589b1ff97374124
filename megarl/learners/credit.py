"""Shares out the credit for a step's scores: rewards, and then advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from megarl.algorithms import custom, objectives
from megarl.algorithms.advantages import BY_GROUP, gae, shaped_rewards
from megarl.config import Config
from megarl.distributed.mesh import Mesh, split_by_dp
from megarl.types import NOT_SAMPLED, Batch, EpisodeSummary, Key, Update, by_group
from megarl.utils.statistics import Tally, merge, tally


@dataclass
class Advantages:
    """For each sample, known on every rank."""

    rewards: dict[Key, float]
    advantages: dict[Key, float]  # the mean, where its tokens have their own
    stats: Tally = field(default_factory=dict)


@dataclass
class Estimator:
    mesh: Mesh
    config: Config
    response_limit: int
    function: Callable[..., Any] | None = None  # the user's

    def by_sample(self, summaries: Sequence[EpisodeSummary]) -> Advantages:
        """All that follows from the scores alone."""
        rewards = shaped_rewards(summaries, self.config.algorithm, self.response_limit)
        is_final = not self.config.credits_tokens
        return Advantages(rewards, self._advantages(summaries, rewards) if is_final else {})

    def by_token(self, updates: Sequence[Update], credit: Advantages) -> Advantages:
        """Bring in what only the last stages hold: each token's KL and value."""
        if not self.config.credits_tokens:
            return credit
        parts = [part for update in updates for part in self._per_token(update, credit.rewards)]
        rewards = {key: value for part in parts for key, value in part.rewards.items()}
        stats = merge(part.stats for part in parts)
        if self.config.has_token_advantages:
            mean, scale = stats["advantage"].mean, (stats["advantage"].variance + 1e-8) ** 0.5
            advantages = {k: (a - mean) / scale for p in parts for k, a in p.advantages.items()}
            for update in updates:
                for values in update.fields.get("advantages", ()):
                    values.sub_(mean).div_(scale)
        else:
            advantages = self._advantages(updates[0].experience.summaries, rewards)
        for update in updates:
            update.advantages = advantages
        return Advantages(rewards, advantages, stats)

    def _advantages(
        self, rows: Sequence[EpisodeSummary], rewards: dict[Key, float]
    ) -> dict[Key, float]:
        groups = by_group(rows)
        table = [[rewards[row.key] for row in group] for group in groups]
        if self.function:
            lengths = [[row.sampled for row in group] for group in groups]
            table = custom.advantages(self.function, table, lengths)
        else:
            table = list(map(BY_GROUP[self.config.algorithm.advantage], table))
        keys = (row.key for group in groups for row in group)
        return dict(zip(keys, (value for values in table for value in values), strict=True))

    @split_by_dp(last_stage=["versions"])
    def _per_token(self, batch: Batch, scores: dict[Key, float]) -> Advantages | None:
        if "last_stage" not in self.mesh.coordinate.roles:
            return None
        algorithm, credit, stats = self.config.algorithm, Advantages({}, {}), []
        results: dict[str, list[torch.Tensor]] = {"advantages": [], "returns": []}
        for number, row in enumerate(batch.rows):
            is_trained = batch.fields["versions"][number] != NOT_SAMPLED
            own = {name: rows[number][is_trained].double() for name, rows in batch.fields.items()}
            rewards = torch.zeros(row.sampled, dtype=torch.float64)
            if self.config.has_kl_in_reward:
                estimator = self.config.kl_estimator
                kl = objectives.kl(own["old_log_probs"], own["ref_log_probs"], estimator)
                rewards -= algorithm.kl_coef * kl
                stats.append(tally(reward_kl=kl))
            rewards[-1] += scores[row.key]
            credit.rewards[row.key] = rewards.sum().item()
            if self.config.has_token_advantages:
                values = own.get("values", torch.zeros_like(rewards))
                lam = algorithm.lam if self.config.has_critic else 1.0
                advantages = gae(rewards, values, algorithm.gamma, lam)
                returns = advantages + values
                credit.advantages[row.key] = advantages.mean().item()
                stats.append(tally(advantage=advantages, returns=returns))
                stats.append(tally(values=values) if self.config.has_critic else {})
                for name, result in {"advantages": advantages, "returns": returns}.items():
                    results[name].append(
                        torch.zeros(row.length).masked_scatter_(is_trained, result.float())
                    )
        if self.config.has_token_advantages:
            batch.fields.update(results)
        credit.stats = merge(stats)
        return credit
