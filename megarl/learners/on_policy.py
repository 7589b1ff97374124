"""What all algorithms share that train on the policy's own samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from megarl.config import ActorConfig, AlgorithmConfig
from megarl.formulas import objectives
from megarl.learners import corrections
from megarl.learners.base import Learner
from megarl.observability import metrics
from megarl.policy import Policy
from megarl.rollout.episodes import EpisodeRunner
from megarl.rollout.stream import RolloutStream
from megarl.trainable import Trainable
from megarl.types import Batch, Metrics, Rollout


@dataclass
class Sampler:
    """Where an on-policy algorithm's episodes come from."""

    stream: RolloutStream
    validation: Callable[[], EpisodeRunner] | None  # makes a runner for the validation set


class OnPolicyLearner(Learner):
    """Samples from the engine, and adds the fields that `PolicyLoss` reads beside the advantage."""

    stream: RolloutStream

    def __init__(
        self,
        policy: Policy,
        actor: ActorConfig,
        steps: int,
        algorithm: AlgorithmConfig,
        objective: objectives.Objective,
        sampler: Sampler,
        reference: Trainable | None,
    ) -> None:
        super().__init__(policy, actor, steps)
        self.algorithm, self.objective, self.reference = algorithm, objective, reference
        self.whole_episodes = algorithm.reads_whole_episodes
        self.stream, self._validation = sampler.stream, sampler.validation

    def collect(self, version: int) -> Rollout | None:
        self.policy.rollout_worker()  # syncs the weights
        with self.timed("gen"):  # episodes are scored while others still decode
            return self.stream.next_batch(version)

    def evaluate(self, version: int) -> Metrics:
        if not self._validation:
            return {}
        runner, worker = self._validation(), self.policy.rollout_worker()
        with self.timed("testing"):
            rollout = worker.sample(runner, range(len(runner.prompts)), version)
            return self.validation_metrics(rollout, runner) if rollout else {}

    def validation_metrics(self, rollout: Rollout, runner: EpisodeRunner) -> Metrics:
        return metrics.validation_metrics(rollout.summaries, runner.prompts)

    @staticmethod
    def add_rollout_fields(rollout: Rollout) -> None:
        """The engine's log-probs, for the importance weights and the mismatch metrics."""
        for episode in rollout.episodes.values() if rollout.has_logprobs else ():
            has_fresh_cache = episode.cache_version == rollout.version
            for sequence in episode.sequences:
                is_fresh = np.equal(sequence.versions, rollout.version) & has_fresh_cache
                sequence.fields.update(rollout_logprobs=sequence.logprobs, is_fresh=is_fresh)

    def add_old_and_reference_logprobs(self, batches: list[Batch]) -> None:
        """Call it before any update.

        The first mini-batch gets its old log-probs from its training pass, whose weights are old.
        """
        needing = [] if self.algorithm.correction == "bypass" else batches[1:]
        needs_all = self.algorithm.has_kl_in_reward or self.algorithm.corrects_whole_step
        if needing := batches if needs_all else needing:
            with self.timed("old_log_prob"):
                for batch in needing:
                    self.policy.forward(batch, into="old_logprobs")
        if self.reference:
            with self.timed("ref"):
                for batch in batches:
                    self.reference.forward(batch, into="ref_logprobs", with_adapters=False)

    def complete(self, batches: list[Batch]) -> None:
        """Call it just before the actor's update."""
        limit = self.stream.runner.sampling.response_limit
        corrections.complete(batches, self.algorithm, self.policy.mesh, limit)
