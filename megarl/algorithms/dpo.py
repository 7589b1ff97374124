"""Direct preference optimization trains on pairs of a chosen and a rejected answer."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any, ClassVar

from megarl.algorithms.base import Algorithm, Needs
from megarl.algorithms.sft import weighted_logprobs

if TYPE_CHECKING:
    from torch import Tensor

    from megarl.config import Config
    from megarl.formulas.tokens import LossFields
    from megarl.policy import Policy
    from megarl.tasks.task import Task
    from megarl.types import Batch, Episode, EpisodeSummary, Metrics, Rollout

CHOSEN = 0  # the index of each answer among its group's episodes
REJECTED = 1


class DirectPreferenceOptimization(Algorithm):
    """DPO (Rafailov et al., 2023) makes each chosen answer more likely than its rejected one.

    An answer's implicit reward is beta times its sum of log pi - log reference, and a pair's margin
    is the chosen answer's reward less the rejected one's. The loss is the mean over pairs of
    -log sigmoid(margin).
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {"dpo": {}}
    keys = ("algorithm.beta",)
    validation_losses = ("dpo_loss",)

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(rows="preferences", reference=True)

    @classmethod
    def episodes_of(cls, task: Task, position: int) -> list[Episode]:
        from megarl.types import Episode

        chosen, rejected = task.prompts.pair(position)
        return [Episode(chosen, "stop"), Episode(rejected, "stop")]

    def __init__(self, config: Config, policy: Policy, tasks: list[Task], steps: int) -> None:
        super().__init__(config, policy, tasks, steps)
        self.reference = policy.add_reference()

    def step(self, rollout: Rollout, step: int) -> Metrics:
        from megarl.algorithms.batches import split_for_updates

        parts = split_for_updates(rollout.summaries, self.config.actor.mini_batch_size)
        batches = [self._shard_pairs(rollout, part) for part in parts]
        with self.policy.timed("ref"):
            for batch in batches:
                self.reference.forward(batch, into="ref_logprobs")
        metrics = self.update_actor(batches, self.loss, step, aggregation="token-mean")
        metrics["actor/dpo_loss"] = metrics["actor/loss"]
        return metrics

    def _shard_pairs(self, rollout: Rollout, summaries: list[EpisodeSummary]) -> Batch:
        """Shard DPO pairs so that the chosen and the rejected answer stay in one micro-batch."""
        from megarl.types import by_group

        groups = by_group(summaries)
        mean_tokens = sum(summary.sampled for summary in summaries) / len(groups)
        pairs = []
        for chosen, rejected in groups:
            if chosen.id not in rollout.episodes:
                continue
            # Each token carries its pair's loss. With this factor, their mean is that over pairs.
            share = mean_tokens / (chosen.sampled + rejected.sampled)
            pair = []
            for summary, sign in ((chosen, 1), (rejected, -1)):
                for sequence in rollout.episodes[summary.id].sequences:
                    sequence.fields.update(sign=sign, share=share)
                    pair.append(sequence)
            pairs.append(pair)
        return self.policy.shard(pairs)

    def loss(self, logprobs: Tensor, fields: LossFields) -> tuple[Tensor, dict[str, Tensor]]:
        """Give each token of a micro-batch, [trained_tokens], its share of its pair's DPO loss."""
        log_ratios = fields["sign"] * fields["weight"] * (logprobs - fields["ref_logprobs"])
        margins = self.settings.beta * _pair_sums(log_ratios, fields)
        share = fields["share"]
        metrics = {"dpo_margin": share * margins, "dpo_accuracy": share * (margins > 0)}
        return share * _pair_loss(margins), metrics

    def validate_rows(self, task: Task) -> Metrics:
        import torch

        from megarl.algorithms.batches import read_validation

        margins_by_source = defaultdict(list)
        for part in read_validation(task, self.policy.world, self.episodes_of):
            log_pi = weighted_logprobs(self.policy, part)
            log_reference = weighted_logprobs(self.reference, part)
            for group in sorted({summary.group for summary in part.summaries}):
                chosen = log_pi[group, CHOSEN] - log_reference[group, CHOSEN]
                rejected = log_pi[group, REJECTED] - log_reference[group, REJECTED]
                source = task.prompts.row(group).data_source
                margins_by_source[source].append(self.settings.beta * (chosen - rejected))
        metrics = {}
        for source, margins in margins_by_source.items():
            losses = _pair_loss(torch.tensor(margins, dtype=torch.float64))
            metrics[f"val-core/{source}/dpo_loss"] = losses.mean().item()
            metrics[f"val-aux/{source}/dpo_margin"] = statistics.fmean(margins)
            metrics[f"val-aux/{source}/dpo_accuracy"] = statistics.fmean(m > 0 for m in margins)
        return metrics


def _pair_loss(margins: Tensor) -> Tensor:
    from torch.nn.functional import logsigmoid

    return -logsigmoid(margins)


def _pair_sums(values: Tensor, fields: LossFields) -> Tensor:
    """Give each token the sum of `values`, [trained_tokens], over both answers of its pair."""
    from megarl.formulas.tokens import sequence_sums

    pair_ends = fields.lengths.cumsum(0)[fields.list_sizes.cumsum(0) - 1]  # [pairs]
    pair_lengths = pair_ends.diff(prepend=pair_ends.new_zeros(1))
    return sequence_sums(values, pair_lengths)
