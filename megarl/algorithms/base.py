"""Defines what a run asks of an algorithm, and the update that all algorithms share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from megarl.algorithms.grading import GRADER_KEYS, Grader
from megarl.formulas.lr_schedule import rate_factor
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.config import Config
    from megarl.distributed.world import World
    from megarl.formulas.tokens import LossFunction
    from megarl.policy import Policy
    from megarl.tasks.task import Task
    from megarl.trainable import Trainable
    from megarl.types import Batch, Episode, EpisodeSummary, Metrics, Rollout

# The keys that only an algorithm reads, and those that matter only where episodes are sampled.
_ALGORITHM_KEYS = ("algorithm.", "critic.", "actor.skip_zero_advantage")
_SAMPLING_KEYS = (
    "rollout.",
    "actor.offload",
    "data.max_prompt_length",
    "data.continue_final_message",
    "data.raw_text_prompts",
)


@dataclass(frozen=True)
class Needs:
    """Says which rows, rewards and models a run must provide for an algorithm."""

    rows: Literal["prompts", "demonstrations", "preferences"] = "prompts"
    rewards: bool = False  # every training episode is scored
    reference: bool = False  # the policy that the run began with
    critic: bool = False
    teacher: bool = False

    @property
    def engine(self) -> bool:
        """Tell whether the algorithm needs a rollout engine, which it does if rows are prompts."""
        return self.rows == "prompts"


class Algorithm(ABC):
    """A subclass of `Algorithm` turns each batch of episodes into an update of the policy.

    The class methods answer from the config alone, before any model is loaded. All ranks call the
    other methods together. The smallest algorithm defines `step`, and trains on scored samples:

        class Reinforce(megarl.Algorithm):
            def step(self, rollout, step):
                for episode in rollout.episodes.values():
                    for sequence in episode.sequences:
                        sequence.fields["reward"] = episode.reward or 0.0
                batches = self.mini_batches(rollout)
                return self.update_actor(batches, lambda logp, f: -f["reward"] * logp, step)

        megarl.register_algorithm("reinforce", Reinforce)

    Attributes:
        presets: for each value of `algorithm.name`, the defaults that it gives other keys of
            the `algorithm` section.
        keys: the keys under `algorithm` and `critic` that it reads, or prefixes of them.
        validation_losses: the names under `val-core/SOURCE/` that it reports without scores.
        critic: a second trained model, which checkpoints keep beside the policy.
        idle_steps: the number of steps before the policy's first update.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    keys: ClassVar[tuple[str, ...]] = ("algorithm.aggregation", "algorithm.kwargs")
    validation_losses: ClassVar[tuple[str, ...]] = ()
    critic: Trainable | None = None
    idle_steps = 0

    # Before any model is loaded.

    @classmethod
    def needs(cls, config: Config) -> Needs:
        """Say which rows, rewards and models the algorithm needs. The default is scored samples."""
        return Needs(rewards=True)

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise a `UserError` if the algorithm cannot train with one task's config."""
        algorithm = config.algorithm
        needs = cls.needs(config)
        if needs.teacher and not algorithm.teacher:
            raise UserError(
                f"algorithm.name={algorithm.name} needs algorithm.teacher, a model's name or folder"
            )
        if algorithm.teacher and not needs.teacher:
            raise UserError("algorithm.teacher needs algorithm.name=distill")
        if not needs.engine:
            if config.data.overlong_prompts not in ("drop", "error"):
                raise UserError(
                    f"{algorithm.name} cuts no rows. Set data.overlong_prompts to drop or error."
                )
            return
        if config.rollout.temperature == 0:
            raise UserError("rollout.temperature must be above 0: greedy samples give no gradient")
        if algorithm.filter_groups and not needs.rewards:
            raise UserError(f"algorithm.filter_groups needs rewards, and {algorithm.name} has none")
        if algorithm.filter_groups and config.rollout.n < 2:
            raise UserError(
                "rollout.n must be at least 2: algorithm.filter_groups compares the samples of one "
                "prompt"
            )

    @classmethod
    def check_code(cls, config: Config) -> None:
        """Load any functions of the user's that the algorithm calls, so that errors show early."""
        return

    @classmethod
    def reads(cls, config: Config, key: str) -> bool:
        """Tell whether a key, such as "rollout.n", can have any effect under this algorithm."""
        needs = cls.needs(config)
        if key in ("algorithm.name", "rollout.max_total_length", "rollout.tools"):
            return True
        if key == "algorithm.teacher":
            return needs.teacher
        if key in GRADER_KEYS:
            return needs.rewards
        if key == "algorithm.mask_truncated" or key.startswith(_SAMPLING_KEYS):
            return needs.engine
        if key.startswith("reward."):
            return needs.rewards or (needs.engine and bool(config.data.val_files))
        return key.startswith(cls.keys) or not key.startswith(_ALGORITHM_KEYS)

    @classmethod
    def inactive_keys(cls, config: Config) -> dict[str, str]:
        """Map each config key that is now without effect to the setting that would activate it."""
        algorithm = config.algorithm
        inactive = {}
        if not algorithm.filter_groups:
            for name in ("max_dropped_batches", "filter_metric", "skip_constant_prompts"):
                inactive[f"algorithm.{name}"] = "algorithm.filter_groups"
        if not algorithm.skip_constant_prompts:
            inactive["algorithm.retry_probability"] = "algorithm.skip_constant_prompts"
        if not algorithm.overlong_penalty:
            inactive["algorithm.overlong_buffer"] = "algorithm.overlong_penalty"
        return inactive

    @classmethod
    def grader(cls, config: Config, response_limit: int) -> Callable[[list[Episode]], bool] | None:
        """Make the function that turns a group's scores into rewards, from one task's config."""
        if not cls.needs(config).rewards:
            return None
        return Grader(config.algorithm, config.reward.unscored, response_limit)

    @classmethod
    def read_batch(cls, tasks: list[Task], group_ids: Iterable[int], world: World) -> Rollout:
        """Read demonstrations or preference pairs as groups. Each rank tokenizes its share."""
        from megarl.algorithms.batches import read_groups

        return read_groups(tasks, list(group_ids), world, cls.episodes_of)

    @classmethod
    def episodes_of(cls, task: Task, position: int) -> list[Episode]:
        """Turn one SFT or DPO row of a task into episodes, whose answers are read, not sampled."""
        from megarl.types import Episode

        return [Episode(task.prompts.sequences(position), "stop")]

    # Training.

    def __init__(self, config: Config, policy: Policy, tasks: list[Task], steps: int) -> None:
        """Store the run's config, policy and tasks. A subclass also loads any further models.

        Args:
            config: the run's config.
            policy: the model to train. `add_reference` and `add_model` give further ones.
            tasks: the run's training tasks.
            steps: the number of steps in the whole run, for learning rate schedules.
        """
        self.config = config
        self.settings = config.resolved_algorithm
        self.policy = policy
        self.tasks = tasks
        self.steps = steps
        self._needs = self.needs(config)

    @abstractmethod
    def step(self, rollout: Rollout, step: int) -> Metrics:
        """Train on one batch, and return the metrics of the update.

        Args:
            rollout: the summaries of all ranks' episodes, and the episodes that this rank owns.
            step: the number of this step, from 1.
        """

    def is_trained(self, summary: EpisodeSummary) -> bool:
        """Tell whether an episode enters the loss: it has tokens, and it is not masked."""
        if self._needs.rewards and summary.reward is None:
            return False
        if self.settings.mask_truncated and summary.finish == "length":
            return False
        return summary.sampled > 0

    def mini_batches(
        self,
        rollout: Rollout,
        has_gradient: Callable[[EpisodeSummary], bool] = lambda summary: True,
        whole_episodes: bool = False,
    ) -> list[Batch]:
        """Split a step's episodes into one batch for each optimizer update, and shard each.

        Args:
            rollout: the step's episodes, whose sequences have the fields that the loss reads.
            has_gradient: episodes for which it is false are not computed, but count in the
                loss's denominators.
            whole_episodes: keeps the sequences of an episode in one micro-batch.
        """
        from megarl.algorithms.batches import owned_sequences, split_for_updates

        batches = []
        for part in split_for_updates(rollout.summaries, self.config.actor.mini_batch_size):
            trained = [summary for summary in part if self.is_trained(summary)]
            if not trained:
                continue
            # One episode always stays, so that every step compares the engine with the trainer.
            computed = [summary.id for summary in trained if has_gradient(summary)]
            computed = computed or [trained[0].id]
            skipped = {summary.id for summary in trained}.difference(computed)
            batch = self.policy.shard(
                owned_sequences(rollout, computed),
                owned_sequences(rollout, skipped),
                whole_episodes=whole_episodes,
            )
            batches.append(batch)
        return batches

    def update_actor(
        self,
        batches: list[Batch],
        loss: LossFunction,
        step: int,
        aggregation: str | None = None,
        first_into: str | None = None,
    ) -> Metrics:
        """Update the policy on each batch, `actor.epochs` times, at this step's learning rate.

        Args:
            batches: the step's mini-batches.
            loss: a loss function, as for `Policy.forward_backward`.
            step: the number of this step, from 1.
            aggregation: how the tokens' losses become one number, if not `algorithm.aggregation`.
            first_into: the name of a field that receives the log-probs of the first forward pass.
        """
        from megarl.algorithms.metrics import actor_metrics

        if not batches:
            return {}
        actor = self.config.actor
        lr = actor.lr * rate_factor(actor, step - self.idle_steps, self.steps - self.idle_steps)
        with self.policy.timed("update_actor"):
            metrics = self.optimize(self.policy, batches, loss, lr, aggregation, first_into)
        updates = len(batches) * actor.epochs
        has_adapters = bool(self.policy.engine.spec.lora_rank)
        recorded = actor_metrics(self.policy.take_stats(), updates, lr, has_adapters)
        return {f"actor/{name}": value for name, value in metrics.items()} | recorded

    def optimize(
        self,
        model: Trainable,
        batches: list[Batch],
        loss: LossFunction,
        lr: float,
        aggregation: str | None = None,
        first_into: str | None = None,
    ) -> Metrics:
        """Take an optimizer step for each batch and epoch, and average the loss's metrics."""
        passes = batches * self.config.actor.epochs
        means: Metrics = {}
        for number, batch in enumerate(passes):
            into = first_into if number == 0 else None
            metrics = model.forward_backward(batch, loss, aggregation, into=into, is_last=True)
            model.optim_step(lr)
            for name, value in metrics.items():
                means[name] = means.get(name, 0.0) + value / len(passes)
        return means

    # Validation.

    def validation_metrics(self, rollout: Rollout, task: Task) -> Metrics:
        """Report the scores of a task's validation episodes, whose group ids are row positions."""
        from megarl.algorithms.batches import source_finder
        from megarl.observability.metrics import validation_metrics

        return validation_metrics(rollout.summaries, source_finder(task))

    def validate_rows(self, task: Task) -> Metrics:
        """Measure the policy on a task's validation rows, for an algorithm that does not sample."""
        raise UserError(f"{self.settings.name} has no validation. Drop data.val_files.")
