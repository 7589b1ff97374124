"""Computes a step's advantages across ranks. The formulas are in algorithms/advantages.py."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megarl.config import AlgorithmConfig
from megarl.distributed.mesh import Mesh, one_to_all
from megarl.formulas import custom, objectives
from megarl.formulas.advantages import GROUP_ESTIMATORS, Advantages, gae, shaped_rewards, whitened
from megarl.types import Batch, EpisodeId, EpisodeSummary, by_group
from megarl.utils.statistics import MetricAccumulator, merge


@dataclass
class AdvantageEstimator:
    """Scores are known on all ranks. Each token's KL and value are only on the last stage."""

    mesh: Mesh
    config: AlgorithmConfig
    response_limit: int
    function: Callable[..., Any] | None = None  # the user's algorithm.advantage

    def from_scores(self, summaries: Sequence[EpisodeSummary]) -> Advantages:
        """The rewards, and the advantages too if they follow from those alone."""
        rewards = shaped_rewards(summaries, self.config, self.response_limit)
        is_final = self.config.needs_only_scores
        return Advantages(rewards, self._within_groups(summaries, rewards) if is_final else {})

    def add_to(
        self, batches: list[Batch], summaries: Sequence[EpisodeSummary], early: Advantages
    ) -> Advantages:
        """Finish what `from_scores` began, and give each batch its `advantages` field."""
        result = early
        if not self.config.needs_only_scores:
            parts = [part for batch in batches for part in self._per_token(batch, early.rewards)]
            # An agent's episode without tokens is in no batch, and keeps its plain reward.
            rewards = early.rewards | {id: r for part in parts for id, r in part.rewards.items()}
            stats = merge(part.stats for part in parts)
            if not parts:
                return Advantages(rewards, dict.fromkeys(rewards, 0.0))
            if self.config.has_token_advantages:  # whitened over all of the step's tokens
                mean, std = stats["advantage"].mean, (stats["advantage"].variance + 1e-8) ** 0.5
                for values in (v for batch in batches for v in batch.fields.get("advantages", ())):
                    values.sub_(mean).div_(std)
                means = {id: (a - mean) / std for p in parts for id, a in p.advantages.items()}
                return Advantages(rewards, dict.fromkeys(rewards, 0.0) | means, stats)
            result = Advantages(rewards, self._within_groups(summaries, rewards), stats)
        for batch in filter(lambda batch: batch.is_last_stage, batches):
            batch.fields["advantages"] = [
                torch.full([s.trained], result.advantages[s.episode], dtype=torch.float32)
                for s in batch.shard
            ]
        return result

    def _within_groups(
        self, summaries: Sequence[EpisodeSummary], rewards: dict[EpisodeId, float]
    ) -> dict[EpisodeId, float]:
        """An episode that no reward applies to gets 0, and is no part of its group's baseline."""
        scored = [summary for summary in summaries if summary.score.applies]
        groups = by_group(summaries) if self.function else [g for g in by_group(scored) if g[1:]]
        table = [[rewards[summary.id] for summary in group] for group in groups]
        if self.function:
            lengths = [[summary.sampled for summary in group] for group in groups]
            table = custom.advantages(self.function, table, lengths)
        else:
            table = list(map(GROUP_ESTIMATORS[self.config.advantage], table))
        ids = (summary.id for group in groups for summary in group)
        zeros = {summary.id: 0.0 for summary in summaries}
        found = zeros | dict(zip(ids, itertools.chain.from_iterable(table), strict=True))
        if self.config.advantage == "reinforce_pp_baseline":
            found = whitened(found, scored)
        return zeros | {summary.id: found[summary.id] for summary in scored}

    @one_to_all
    def _per_token(self, batch: Batch, scores: dict[EpisodeId, float]) -> Advantages | None:
        """Each token's reward, with the KL penalty, and from those GAE or the return."""
        if not batch.is_last_stage:
            return None
        config, result, metrics = self.config, Advantages({}, {}), MetricAccumulator()
        added: dict[str, dict[int, torch.Tensor]] = {"advantages": {}, "returns": {}}  # by row
        # An episode's sequences are neighbours, but in the prefix tree's order. They count as one
        # in the order of their starts.
        for id, own in itertools.groupby(enumerate(batch.shard), lambda pair: pair[1].episode):
            rows = [row for row, _ in sorted(own, key=lambda pair: pair[1].index)]
            sizes = [batch.shard[row].trained for row in rows]
            fields = {
                k: torch.cat([v[row] for row in rows]).double() for k, v in batch.fields.items()
            }
            rewards = torch.zeros(sum(sizes), dtype=torch.float64)
            if config.has_kl_in_reward:
                (coef, estimator), old = config.reward_kl, fields["old_logprobs"]
                kl = objectives.kl(old, fields["ref_logprobs"], estimator, config.kl_cap)
                rewards -= coef * kl
                metrics.add(reward_kl=kl)
            rewards[-1] += scores[id]
            result.rewards[id] = rewards.sum().item()
            if config.has_token_advantages:
                values = fields.get("values", torch.zeros_like(rewards))
                advantages = gae(
                    rewards, values, config.gamma, config.lam if config.has_critic else 1
                )
                result.advantages[id] = advantages.mean().item()
                metrics.add(advantage=advantages, returns=advantages + values)
                if config.has_critic:
                    metrics.add(values=values)
                for name, whole in (("advantages", advantages), ("returns", advantages + values)):
                    added[name].update(zip(rows, whole.float().split(sizes), strict=True))
        if config.has_token_advantages:
            for name, by_row in added.items():
                batch.fields[name] = [by_row[row] for row in sorted(by_row)]
        result.stats = metrics.read()
        return result
