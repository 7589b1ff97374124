"""What the training loop asks of an algorithm, and the update that all algorithms share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import torch

from megarl.config import ActorConfig
from megarl.formulas.advantages import Advantages
from megarl.formulas.lr_schedule import rate_factor
from megarl.formulas.tokens import LossFunction
from megarl.observability import metrics
from megarl.policy import Policy
from megarl.trainable import Trainable
from megarl.types import Batch, EpisodeId, Metrics, Rollout, Sequence, Stream, by_group
from megarl.utils.statistics import Stats

if TYPE_CHECKING:
    from megarl.training.engine import TrainEngine

T = TypeVar("T")


class Learner(ABC):
    """All ranks call each method together. `step` counts from 1, and a policy version from 0."""

    stream: Stream  # its place in the data, which a checkpoint keeps
    critic: Trainable | None = None
    idle_steps = 0  # before the actor's first update, where its schedule starts
    whole_episodes = False  # keep the sequences of an episode in one micro-batch

    def __init__(self, policy: Policy, actor: ActorConfig, steps: int) -> None:
        self.policy, self.actor, self.steps, self.timed = policy, actor, steps, policy.timed

    @abstractmethod
    def collect(self, version: int) -> Rollout | None:
        """The next batch, or None if the run was asked to end before that was full."""

    @abstractmethod
    def learn(self, rollout: Rollout, step: int) -> tuple[Advantages, Metrics]:
        """Update the weights. The advantages are for the sample dumps."""

    @abstractmethod
    def evaluate(self, version: int) -> Metrics:
        """The validation metrics, if there is a validation set."""

    def state(self) -> tuple["TrainEngine", "TrainEngine | None", Stream]:
        """What a checkpoint keeps: the actor, any critic, and the place in the data."""
        return self.policy.engine, self.critic.engine if self.critic else None, self.stream

    def mini_batches(
        self, rollout: Rollout, has_gradient: Callable[[EpisodeId], bool] = lambda _: True
    ) -> list[Batch]:
        """One batch for each optimizer step.

        They are split first and sharded second, so that the layout cannot change the result.
        """
        groups = by_group(rollout.summaries)
        size, batches = self.actor.mini_batch_size or len(groups), []
        for start in range(0, len(groups), size):
            ids = [s.id for group in groups[start : start + size] for s in group if s.sampled]
            # One episode always stays, so that every step compares the engine with the trainer.
            kept = list(filter(has_gradient, ids)) or ids[:1]
            skipped = set(ids).difference(kept)
            parts = _owned(rollout, kept), _owned(rollout, skipped)
            if ids:  # agents that all failed have left no tokens
                batches.append(self.policy.shard(*parts, whole_episodes=self.whole_episodes))
        return batches

    def optimize(
        self,
        model: Trainable,
        batches: list[Batch],
        loss: LossFunction,
        lr: float,
        first_into: str | None = None,
    ) -> Stats:
        """Run `actor.epochs` passes. The first forward's log-probs go to the field `first_into`."""
        for number, batch in enumerate(batches * self.actor.epochs):
            model.forward_backward(batch, loss, into=None if number else first_into, is_last=True)
            model.optim_step(lr)
        return model.take_stats()

    def update_actor(
        self, batches: list[Batch], loss: LossFunction, step: int, first_into: str | None = None
    ) -> Metrics:
        if not batches:
            return {}
        lr = self.actor.lr * rate_factor(
            self.actor, step - self.idle_steps, self.steps - self.idle_steps
        )
        with self.timed("update_actor"):
            stats = self.optimize(self.policy, batches, loss, lr, first_into)
        has_adapters = bool(self.policy.engine.spec.lora_rank)
        return metrics.actor_metrics(stats, len(batches) * self.actor.epochs, lr, has_adapters)

    def logprob_sums(self, model: Trainable, rollout: Rollout) -> dict[EpisodeId, float]:
        """Of each episode that this rank owns, the sum over its trained tokens."""
        sequences = list(_owned(rollout, rollout.episodes))
        sums = dict.fromkeys(rollout.episodes, 0.0)
        for sequence, values in zip(sequences, model.logprobs(sequences), strict=True):
            assert sequence.episode_id is not None
            sums[sequence.episode_id] += values.sum(dtype=torch.float64).item()
        return sums

    def on_all_ranks(self, own: dict[EpisodeId, T]) -> dict[EpisodeId, T]:
        return {k: v for part in self.policy.world.all_gather(own) for k, v in part.items()}


def _owned(rollout: Rollout, ids: Iterable[EpisodeId]) -> Iterator[Sequence]:
    return (s for id in ids if id in rollout.episodes for s in rollout.episodes[id].sequences)
