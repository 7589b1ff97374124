"""On-policy distillation: the student samples, and the teacher's log-probs replace the reward."""

from typing import Any

from megarl.formulas.advantages import Advantages
from megarl.formulas.losses import DistillationLoss
from megarl.learners.on_policy import OnPolicyLearner
from megarl.observability import metrics
from megarl.rollout.episodes import EpisodeRunner
from megarl.trainable import Trainable
from megarl.types import Batch, EpisodeId, Metrics, Rollout


class Distillation(OnPolicyLearner):
    """`on_policy` are the base class's arguments."""

    def __init__(self, *on_policy: Any, teacher: Trainable) -> None:
        super().__init__(*on_policy)
        self.teacher = teacher

    def learn(self, rollout: Rollout, step: int) -> tuple[Advantages, Metrics]:
        self.add_rollout_fields(rollout)
        batches = self.mini_batches(rollout)
        self.add_old_and_reference_logprobs(batches)
        with self.timed("teacher"):
            for batch in batches:
                self.teacher.forward(batch, into="teacher_logprobs")
        self.complete(batches)
        loss = DistillationLoss(self.algorithm, self.objective)
        results = self.update_actor(batches, loss, step, first_into="old_logprobs")

        kl, summaries = self._reverse_kl(batches), rollout.summaries
        results["distill/reverse_kl"] = sum(kl.values()) / max(sum(s.sampled for s in summaries), 1)
        advantages = Advantages.zeros(summaries)
        advantages.advantages = {s.id: -kl.get(s.id, 0.0) / max(s.sampled, 1) for s in summaries}
        return advantages, results | metrics.rollout_metrics(rollout)

    def _reverse_kl(self, batches: list[Batch]) -> dict[EpisodeId, float]:
        """Each episode's sum of log pi_old - log q, on all ranks."""
        sums: dict[EpisodeId, float] = {}
        for batch in batches if self.policy.mesh.coordinate.is_collector else ():
            for row, sequence in enumerate(batch.shard):
                old = batch.fields[self.algorithm.old_logprobs_field][row]
                gap = (old - batch.fields["teacher_logprobs"][row]).double().sum().item()
                sums[sequence.episode] = sums.get(sequence.episode, 0.0) + gap
        return self.on_all_ranks(sums)

    def validation_metrics(self, rollout: Rollout, runner: EpisodeRunner) -> Metrics:
        """The scores, or for a validation set that cannot be scored, the reverse KL."""
        if runner.task.is_scored:
            return super().validation_metrics(rollout, runner)
        student, teacher = (self.logprob_sums(m, rollout) for m in (self.policy, self.teacher))
        kl = self.on_all_ranks({id: student[id] - teacher[id] for id in student})
        return metrics.token_means("reverse_kl", kl, rollout.summaries, runner.prompts)
