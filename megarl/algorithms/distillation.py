"""In on-policy distillation the student samples, and a teacher's log-probs replace the reward."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from megarl.algorithms.base import Needs
from megarl.algorithms.on_policy import OnPolicy
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megarl.config import Config
    from megarl.policy import Policy
    from megarl.tasks.task import Task
    from megarl.trainable import Trainable
    from megarl.types import EpisodeId, Metrics, Rollout, Sequence


@dataclass
class _Teacher:
    """A teacher is a frozen model, which grades the episodes of the tasks that name it."""

    model: Trainable
    stop_ids: set[int]  # the tokens with which it would end a turn
    tasks: set[str]


class Distillation(OnPolicy):
    """Distillation minimizes the reverse KL to a teacher q, on the student's own samples.

    A token's advantage is log q - log pi_old (Agarwal et al., 2024). Both are taken over the whole
    vocabulary even if sampling is truncated: under top-p, a student that is sure of a wrong token
    would keep only that token, and have no gradient. All tokens that end a turn count as one, since
    the teacher may have been trained to end its turns with another token.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {"distill": {}}
    keys = (*OnPolicy.keys, "algorithm.teacher_gap_cap")
    validation_losses = ("reverse_kl",)

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(teacher=True, reference=config.algorithm.has_reference)

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        settings = config.algorithm
        if settings.has_kl_in_reward:
            key = "kl_in=reward" if settings.kl_in == "reward" else "reward_kl_coef"
            raise UserError(f"algorithm.{key} needs rewards, and {settings.name} has none")

    def __init__(self, config: Config, policy: Policy, tasks: list[Task], steps: int) -> None:
        from megarl.renderers.chat import Renderer

        super().__init__(config, policy, tasks, steps)
        self.stop_ids = {id for task in tasks for id in task.renderer.stop_ids}
        by_folder = {}
        for task in tasks:
            assert task.teacher is not None
            folder = task.teacher.folder.resolve()
            if folder not in by_folder:
                stop_ids = set(Renderer(task.teacher).stop_ids)
                by_folder[folder] = _Teacher(policy.add_model(task.teacher), stop_ids, set())
            by_folder[folder].tasks.add(task.name)
        self.teachers = list(by_folder.values())

    def step(self, rollout: Rollout, step: int) -> Metrics:
        self.add_rollout_fields(rollout)
        self._undo_truncation_of_rollout_logprobs(rollout)
        kl_sums = self._compare_with_teachers(rollout)
        for id, episode in rollout.episodes.items():
            episode.advantage = -kl_sums[id] / max(episode.sampled, 1)

        batches = self.mini_batches(rollout, whole_episodes=self.settings.reads_whole_episodes)
        with contextlib.ExitStack() as stack:
            for model in filter(None, (self.policy, self.reference)):
                stack.enter_context(model.without_truncation())
            self.add_old_and_reference_logprobs(batches)
            metrics = self.update_policy(rollout, batches, step)
        tokens = sum(summary.sampled for summary in rollout.summaries)
        if tokens:
            metrics["distill/reverse_kl"] = sum(kl_sums.values()) / tokens
        return metrics

    def validation_metrics(self, rollout: Rollout, task: Task) -> Metrics:
        """Report the scores, or the reverse KL for validation rows that cannot be scored."""
        from megarl.algorithms.batches import source_finder
        from megarl.observability.metrics import token_means

        if task.is_scored:
            return super().validation_metrics(rollout, task)
        kl_sums = self._compare_with_teachers(rollout)
        return token_means("reverse_kl", kl_sums, rollout.summaries, source_finder(task))

    def _compare_with_teachers(self, rollout: Rollout) -> dict[EpisodeId, float]:
        """Set each sequence's `advantages`, and return every episode's sum of log pi - log q."""
        from megarl.algorithms.batches import from_all_ranks, owned_sequences

        kl_sums = dict.fromkeys(rollout.episodes, 0.0)
        for teacher in self.teachers:
            ids = [s.id for s in rollout.summaries if s.task in teacher.tasks and s.sampled]
            if not ids:
                continue
            sequences = owned_sequences(rollout, ids)
            with self.policy.timed("old_log_prob"), self.policy.without_truncation():
                students = self.policy.logprobs(sequences, merged_tokens=self.stop_ids)
            with self.policy.timed("teacher"), teacher.model.without_truncation():
                all_stop_ids = self.stop_ids | teacher.stop_ids
                teachers = teacher.model.logprobs(sequences, merged_tokens=all_stop_ids)
            for sequence, log_pi, log_q in zip(sequences, students, teachers, strict=True):
                assert sequence.episode_id is not None
                kl_sums[sequence.episode_id] += (log_pi - log_q).double().sum().item()
                sequence.fields["advantages"] = self._advantages(sequence, log_q - log_pi, teacher)
        return dict(sorted(from_all_ranks(kl_sums, self.policy.world).items()))

    def _advantages(self, sequence: Sequence, gap: Tensor, teacher: _Teacher) -> Tensor:
        """Turn log q - log pi, [length], into the advantages of a sequence's tokens."""
        # A token that ends only the teacher's turns must not earn the teacher's wish to stop.
        false_stop_ids = teacher.stop_ids - self.stop_ids
        false_stops = [i for i, token in enumerate(sequence.tokens) if token in false_stop_ids]
        gap[false_stops] = gap[false_stops].clamp(max=0)
        cap = self.settings.teacher_gap_cap
        return gap.clamp(-cap, cap) if cap else gap

    def _undo_truncation_of_rollout_logprobs(self, rollout: Rollout) -> None:
        """Rescale the engine's probabilities to undo the renormalization of top-k and top-p.

        The loss sees untruncated log-probs, so importance weights and mismatch metrics would
        otherwise take the truncation for a difference between the engine and the trainer.
        """
        from megarl.algorithms.batches import owned_sequences

        is_truncated = self.config.rollout.top_k > 0 or self.config.rollout.top_p < 1
        if not (is_truncated and rollout.has_logprobs):
            return
        sequences = owned_sequences(rollout, rollout.episodes)
        with self.policy.timed("old_log_prob"):
            truncated = self.policy.logprobs(sequences)
            with self.policy.without_truncation():
                whole = self.policy.logprobs(sequences)
        for sequence, log_kept, log_all in zip(sequences, truncated, whole, strict=True):
            engine = log_all.new_tensor(sequence.logprobs)
            sequence.fields["rollout_logprobs"] = engine + (log_all - log_kept)
