"""The models on the trainer's mesh, and the passes that a step makes through each."""

from collections.abc import Sequence

from megarl.algorithms import custom
from megarl.algorithms.losses import PolicyLoss, ValueLoss
from megarl.algorithms.lr_schedule import rate_factor
from megarl.algorithms.objectives import OBJECTIVES
from megarl.builder import Job
from megarl.distributed.balance import cut_updates
from megarl.distributed.mesh import Mesh
from megarl.models.spec import ModelSpec
from megarl.observability import metrics
from megarl.observability.metrics import Metrics, PhaseTimer
from megarl.training.engine import TrainEngine
from megarl.types import Key, Rollout, Update
from megarl.utils.statistics import Tally, merge


class Roles:
    """The actor, and a reference and a critic where the algorithm needs them."""

    def __init__(self, job: Job, mesh: Mesh, timed: PhaseTimer) -> None:
        self.job, self.config, self.timed = job, job.config, timed
        config, limit = job.config, job.sampling.response_limit

        def model(spec: ModelSpec) -> TrainEngine:
            temperature, seed = config.rollout.temperature, config.trainer.seed
            return TrainEngine(mesh, spec, config.actor, job.dtype, temperature, seed)

        self.actor = model(job.actor_spec)
        self.reference = None
        if config.algorithm.kl_coef:  # under its adapters the actor is still the base model
            self.reference = self.actor if config.model.lora.rank else model(job.spec)
        own = job.functions.get("algorithm.loss")
        objective = custom.objective(own) if own else OBJECTIVES[config.algorithm.loss]
        self.actor.make_trainable(PolicyLoss(config, limit, objective))
        self.critic = model(job.spec.with_value_head()) if config.has_critic else None
        if self.critic:
            self.critic.make_trainable(ValueLoss(config, limit))
        self.others = [m for m in (self.reference, self.critic) if m and m is not self.actor]

    def prepare(self, experience: Rollout, advantages: dict[Key, float]) -> list[Update]:
        """Cut the batch into optimizer steps, and add what the models say before any of them."""
        config = self.config
        groups = config.actor.mini_batch_size or config.data.batch_size
        dp_size, skips = self.actor.mesh.dp_size, config.skips_zero_advantage
        updates = cut_updates(experience, advantages, groups, dp_size, skips)
        # The first update meets the old policy itself, and bypass takes the engine for it.
        need_old = [] if config.correction == "bypass" else updates[1:]
        passes = [
            (
                "old_log_prob",
                self.actor,
                "old_log_probs",
                updates if config.has_kl_in_reward else need_old,
            ),
            ("ref", self.reference, "ref_log_probs", updates),
            ("values", self.critic, "values", updates),
        ]
        for phase, model, field, chosen in passes:
            if model and chosen:
                with self.timed(phase):
                    for update in chosen:
                        model.infer(update, into=field, as_base=phase == "ref")
        return updates

    def update(self, updates: Sequence[Update], step: int) -> Metrics:
        """`step` counts from 1."""
        actor, critic = self.config.actor, self.config.critic
        results: Metrics = {}
        factor, updates = rate_factor(actor, step, self.job.steps), list(updates) * actor.epochs
        if self.critic:
            with self.timed("update_critic"):
                stats = _train(self.critic, updates, critic.lr * factor, None)
            results |= metrics.critic_metrics(stats, len(updates), critic.lr * factor)
        if not self.critic or step > critic.warmup_steps:
            with self.timed("update_actor"):
                stats = _train(self.actor, updates, actor.lr * factor, "old_log_probs")
            results |= metrics.actor_metrics(stats, len(updates), actor.lr * factor)
            if self.config.model.lora.rank:  # frozen weights need no gradient of their own
                results["perf/update_tflop"] *= 2 / 3
        return results


def _train(model: TrainEngine, updates: list[Update], lr: float, keep_first: str | None) -> Tally:
    first = model.update(updates[0], lr, keep_as=keep_first)
    return merge([*first, *(part for later in updates[1:] for part in model.update(later, lr))])
