"""Computes a step's advantages across ranks, with the formulas of formulas/advantages.py.

Rewards are known on all ranks. A token's KL and value are known only on the last pipeline stage.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch

from megarl.algorithms.corrections import rows_by_episode
from megarl.config import AlgorithmConfig
from megarl.distributed.mesh import Mesh, one_to_all
from megarl.formulas import custom, objectives
from megarl.formulas.advantages import GROUP_ESTIMATORS, Advantages, gae, whitened
from megarl.types import Batch, EpisodeId, EpisodeSummary, by_group
from megarl.utils.statistics import MetricAccumulator, merge

ByEpisode = dict[EpisodeId, float]


@dataclass
class AdvantageEstimator:
    """An estimator gives each episode that has a reward its advantage, for one step at a time.

    Under `reward.unscored=lowest`, an episode without a final score has only borrowed its reward.
    Whatever the formula, its advantage is then at most 0, and at most that of any scored episode
    in its group. Whitening, a critic or a KL penalty could otherwise make a failure pay.

    Attributes:
        mesh: the trainer's ranks.
        settings: the `algorithm` section.
        is_trained: tells whether an episode enters the loss. One that does not may still have a
            reward, which counts in its group's baseline.
        lowest_tasks: the names of the tasks with `reward.unscored=lowest`.
        function: the user's `algorithm.advantage`, if there is one.
    """

    mesh: Mesh
    settings: AlgorithmConfig
    is_trained: Callable[[EpisodeSummary], bool]
    lowest_tasks: Container[str]
    function: Callable[..., Any] | None = None

    def from_rewards(self, summaries: list[EpisodeSummary]) -> Advantages:
        """Collect the rewards, and compute the advantages too if they need no model's outputs."""
        rewards = {s.id: s.reward for s in summaries if s.reward is not None}
        if self.settings.has_token_advantages or self.settings.has_kl_in_reward:
            return Advantages(rewards, {})
        return Advantages(rewards, self._group_advantages(summaries, rewards))

    def add_to(
        self, batches: list[Batch], summaries: list[EpisodeSummary], result: Advantages
    ) -> None:
        """Compute advantages that need KL or values, and set each batch's `advantages` field."""
        settings = self.settings
        if not batches:
            return
        if settings.has_token_advantages or settings.has_kl_in_reward:
            parts = [part for batch in batches for part in self._per_token(batch, result.rewards)]
            for part in parts:
                result.rewards |= part.rewards
                result.advantages |= part.advantages
            result.stats = merge(part.stats for part in parts)
            result.rewards |= self._lowest_after_kl(summaries, result.rewards)
        if settings.has_token_advantages:
            _whiten_tokens(batches, result)
            constant = self._capped(summaries, result.advantages)
        elif settings.has_kl_in_reward:
            constant = self._group_advantages(summaries, result.rewards)
        else:
            constant = result.advantages
        result.advantages |= constant
        for batch in batches:
            if batch.is_last_stage:
                _fill_advantages(batch, constant)

    def _has_borrowed_reward(self, summary: EpisodeSummary) -> bool:
        assert summary.score is not None
        return summary.score.value is None and summary.task in self.lowest_tasks

    def _group_advantages(self, summaries: list[EpisodeSummary], rewards: ByEpisode) -> ByEpisode:
        """Compare the rewards within each group, and return the trained episodes' advantages."""
        groups = by_group(summary for summary in summaries if summary.id in rewards)
        # Masking may have left an episode alone in its group, with nothing to compare it with.
        smallest = 1 if self.function and len(by_group(summaries)[0]) == 1 else 2
        groups = [group for group in groups if len(group) >= smallest]
        table = [[rewards[summary.id] for summary in group] for group in groups]
        if self.function:
            lengths = [[summary.sampled for summary in group] for group in groups]
            table = custom.advantages(self.function, table, lengths)
        else:
            table = [GROUP_ESTIMATORS[self.settings.advantage](row) for row in table]

        found: ByEpisode = {}
        for group, row in zip(groups, table, strict=True):
            found.update(zip((summary.id for summary in group), row, strict=True))
        trained = list(filter(self.is_trained, summaries))
        advantages = {summary.id: found.get(summary.id, 0.0) for summary in trained}
        if self.settings.advantage == "reinforce_pp_baseline":
            advantages = whitened(advantages, trained)
        return advantages | self._capped(summaries, advantages)

    def _capped(self, summaries: list[EpisodeSummary], advantages: ByEpisode) -> ByEpisode:
        """Cap each unscored episode's advantage at 0 and at its group's lowest scored advantage."""
        capped = {}
        for group in by_group(summary for summary in summaries if summary.id in advantages):
            scored = [advantages[s.id] for s in group if not self._has_borrowed_reward(s)]
            for summary in filter(self._has_borrowed_reward, group):
                capped[summary.id] = min(0.0, advantages[summary.id], *scored)
        return capped

    def _lowest_after_kl(self, summaries: list[EpisodeSummary], rewards: ByEpisode) -> ByEpisode:
        """Give each unscored episode its group's lowest reward, as it is after the KL penalty."""
        lowest = {}
        for group in by_group(summary for summary in summaries if summary.id in rewards):
            borrowers = list(filter(self._has_borrowed_reward, group))
            failed = {s.id for s in borrowers if s.score and s.score.failure}
            for summary in borrowers:
                lowest[summary.id] = min(rewards[s.id] for s in group if s.id not in failed)
        return lowest

    @one_to_all
    def _per_token(self, batch: Batch, rewards: ByEpisode) -> Advantages | None:
        """Subtract each token's KL penalty from the rewards, and compute GAE or the returns.

        The result has each episode's total reward and mean advantage, before whitening. The
        tokens' own advantages and returns become fields of the batch.
        """
        if not batch.is_last_stage:
            return None
        settings = self.settings
        result = Advantages({}, {})
        metrics = MetricAccumulator()
        row_advantages: dict[int, torch.Tensor] = {}
        row_returns: dict[int, torch.Tensor] = {}
        for id, rows in rows_by_episode(batch).items():
            # An episode's sequences count as one, end to end.
            sizes = [batch.shard[row].trained for row in rows]
            fields = {
                name: torch.cat([tensors[row] for row in rows]).double()
                for name, tensors in batch.fields.items()
            }
            token_rewards = torch.zeros(sum(sizes), dtype=torch.float64)
            if settings.has_kl_in_reward:
                coef, estimator = settings.reward_kl
                kl = objectives.kl(
                    fields["old_logprobs"], fields["ref_logprobs"], estimator, settings.kl_cap
                )
                token_rewards -= coef * kl
                metrics.add(reward_kl=kl)
            token_rewards[-1] += rewards[id]
            result.rewards[id] = token_rewards.sum().item()
            if not settings.has_token_advantages:
                continue

            values = fields.get("values", torch.zeros_like(token_rewards))
            lam = settings.lam if settings.has_critic else 1.0
            advantages = gae(token_rewards, values, settings.gamma, lam)
            returns = advantages + values
            result.advantages[id] = advantages.mean().item()
            metrics.add(advantage=advantages, returns=returns)
            if settings.has_critic:
                metrics.add(values=values)
            row_advantages.update(zip(rows, advantages.float().split(sizes), strict=True))
            row_returns.update(zip(rows, returns.float().split(sizes), strict=True))
        if settings.has_token_advantages:
            batch.fields["advantages"] = [row_advantages[row] for row in sorted(row_advantages)]
            batch.fields["returns"] = [row_returns[row] for row in sorted(row_returns)]
        result.stats = metrics.read()
        return result


def _whiten_tokens(batches: list[Batch], result: Advantages) -> None:
    """Standardize the tokens' advantages over the whole step, and the episodes' means with them."""
    mean = result.stats["advantage"].mean
    std = math.sqrt(result.stats["advantage"].variance + 1e-8)
    for batch in batches:
        for advantages in batch.fields.get("advantages", ()):
            advantages.sub_(mean).div_(std)
    result.advantages = {id: (value - mean) / std for id, value in result.advantages.items()}


def _fill_advantages(batch: Batch, advantages: ByEpisode) -> None:
    """Copy each listed episode's advantage to all of its tokens. Other episodes keep theirs."""
    field = []
    for row, sequence in enumerate(batch.shard):
        if sequence.episode in advantages:
            value = advantages[sequence.episode]
            field.append(torch.full([sequence.trained], value, dtype=torch.float32))
        else:
            field.append(batch.fields["advantages"][row])
    batch.fields["advantages"] = field
