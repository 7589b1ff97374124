"""The training loop, and the handover of weights and memory between trainer and engine."""

from collections import deque

from megarl import metrics
from megarl.algo.advantages import group_advantages, shaped_rewards
from megarl.algo.losses import PolicyLoss
from megarl.algo.schedule import learning_rate
from megarl.algo.tally import merge
from megarl.dist import device
from megarl.dist.balance import cut_updates
from megarl.job import Job
from megarl.metrics import Metrics, Stopwatch
from megarl.models.files import write_model
from megarl.output.folder import RunFolder
from megarl.records import Experience, Key
from megarl.train.engine import TrainEngine, start_megatron


class Trainer:
    """Every rank builds one and runs the same loop."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder, self.timed = job, folder, Stopwatch()
        config = self.config = job.config

        # The engine comes first: it sizes its cache by the memory that it finds free.
        self.engine, self.rollout = job.start_rollout(from_files=False)
        self.engine_version: int | None = None
        self.hand_over_to_trainer()

        mesh = start_megatron(job.world, config.actor, config.trainer.seed)
        model = (mesh, job.spec, config.actor, job.dtype, config.rollout.temperature)
        self.reference = TrainEngine(*model) if config.algorithm.kl_coef else None
        self.actor = TrainEngine(*model)
        self.actor.make_trainable(
            PolicyLoss(config.algorithm, job.sampling.response_limit, config.corrects_rollout)
        )

    def fit(self) -> None:
        self.folder.log(0, self.evaluate_if_due(0) | self.timed.take())
        for step in range(1, self.job.steps + 1):
            with self.timed("step"):
                self.hand_over_to_engine(version=step - 1)
                with self.timed("gen"):  # answers are scored while others still decode
                    experience = self.rollout.generate(version=step - 1)
                assert experience is not None
                self.hand_over_to_trainer()
                rewards = shaped_rewards(
                    experience.summaries, self.config.algorithm, self.job.sampling.response_limit
                )
                advantages = group_advantages(experience.summaries, rewards)
                results = self.update(step, experience, advantages)
            if self.config.trainer.dump_samples:
                self.folder.dump(step, experience, rewards, advantages)
            results |= metrics.batch_metrics(experience, rewards, advantages)
            results |= self.evaluate_if_due(step) | self.timed.take()
            self.folder.log(
                step, results | metrics.performance_metrics(results, self.job.world.size)
            )
        self.export()

    def update(self, step: int, experience: Experience, advantages: dict[Key, float]) -> Metrics:
        actor = self.config.actor
        groups = actor.mini_batch_size or self.config.data.batch_size
        updates = cut_updates(experience, advantages, groups, self.actor.mesh.dp_size)
        for update in updates[1:]:  # the first one meets the old policy itself
            with self.timed("old_log_prob"):
                self.actor.compute_log_probs(update, into="old_log_probs")
        if self.reference:
            with self.timed("ref"):
                for update in updates:
                    self.reference.compute_log_probs(update, into="ref_log_probs")
        lr = learning_rate(actor, step, self.job.steps)
        with self.timed("update_actor"):
            stats = merge(part for update in updates for part in self.actor.update(update, lr))
        return metrics.actor_metrics(stats, len(updates), lr)

    def hand_over_to_engine(self, version: int) -> None:
        if self.engine_version == version:
            return  # evaluation has just done it
        with self.timed("update_weights"):
            device.release_cached_memory()
            if self.job.engine_sleeps:
                self.engine.wake("weights")
            self.engine.load_weights(self.actor.weights())
            device.release_cached_memory()
            if self.job.engine_sleeps:
                self.engine.wake("kv_cache")
        self.engine_version = version

    def hand_over_to_trainer(self) -> None:
        if self.job.engine_sleeps:
            self.engine.sleep()

    def evaluate_if_due(self, step: int) -> Metrics:
        prompts, every = self.job.validation, self.config.trainer.eval_every
        if not prompts or not (step in (0, self.job.steps) or (every and step % every == 0)):
            return {}
        self.hand_over_to_engine(version=step)
        rollout = self.config.rollout
        with self.timed("testing"):
            answers = self.rollout.sample(
                prompts, range(len(prompts)), step, rollout.val_n, rollout.val_temperature
            )
        return metrics.validation_metrics(answers.summaries, prompts) if answers else {}

    def export(self) -> None:
        tensors, target = self.actor.weights(), self.folder.path / "hf"
        if self.folder.writes:
            write_model(target, self.job.spec, self.job.text.tokenizer, tensors)
        deque(tensors, maxlen=0)  # the other ranks take part in gathering them
        self.job.world.say(f"wrote the trained model to {target}")
