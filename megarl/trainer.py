"""The training loop."""

import signal
from collections import deque

from megarl import metrics
from megarl.algo.advantages import group_advantages, shaped_rewards
from megarl.algo.losses import PolicyLoss
from megarl.algo.schedule import learning_rate
from megarl.algo.tally import merge
from megarl.checkpoint import saving
from megarl.checkpoint.resume import Resume
from megarl.dist.balance import cut_updates
from megarl.handover import Handover
from megarl.job import Job
from megarl.metrics import Metrics, Stopwatch
from megarl.models.files import write_model
from megarl.output.folder import RunFolder
from megarl.records import Experience, Key
from megarl.stopping import StopRequests
from megarl.train.engine import TrainEngine, start_megatron


class Trainer:
    """Every rank builds one and runs the same loop."""

    def __init__(
        self, job: Job, folder: RunFolder, stop: StopRequests, resume: Resume | None
    ) -> None:
        self.job, self.folder, self.stop, self.timed = job, folder, stop, Stopwatch(job.world)
        config = self.config = job.config
        self.matmul_rate = metrics.matmul_rate(job.world, job.dtype, seconds=0.2)

        # The engine comes first: it sizes its cache by the memory that it finds free.
        engine, self.rollout = job.start_rollout(from_files=False)
        self.rollout.wants_halt = stop.noticed
        if job.engine_sleeps:
            engine.sleep()

        mesh = start_megatron(job.world, config.actor, config.trainer.seed)
        model = (mesh, job.spec, config.actor, job.dtype, config.rollout.temperature)
        self.reference = TrainEngine(*model) if config.algorithm.kl_coef else None
        self.actor = TrainEngine(*model)
        self.actor.make_trainable(
            PolicyLoss(config.algorithm, job.sampling.response_limit, config.corrects_rollout)
        )
        others = [self.reference] if self.reference else []
        self.handover = Handover(
            engine, self.actor, others, job.engine_sleeps, job.trainer_offloads
        )

        self.step = 0  # the number of finished steps, which is the policy's version
        self.results: Metrics = {}  # of that step
        self.is_saved = True
        if resume:
            saving.restore(resume, self.actor, self.rollout)
            self.step, self.results = resume.manifest.step, resume.manifest.metrics
        stop.listen_for(signal.SIGTERM)  # until here there was nothing to save

    def fit(self) -> None:
        algorithm, limit = self.config.algorithm, self.job.sampling.response_limit
        self.close_step()
        while self.step < self.job.steps and not self.stop.agreed():
            with self.timed("step"):
                self.hand_over_to_engine()
                experience = self.generate()  # answers are scored while others still decode
                if experience is None:
                    break
                self.hand_over_to_trainer()
                rewards = shaped_rewards(experience.summaries, algorithm, limit)
                advantages = group_advantages(experience.summaries, rewards)
                self.results = self.update(experience, advantages)
            self.step += 1
            self.results |= metrics.batch_metrics(experience, rewards, advantages)
            if self.config.trainer.dump_samples:
                self.folder.dump(self.step, experience, rewards, advantages)
            self.close_step()

    def generate(self) -> Experience | None:
        self.is_saved = False
        with self.timed("gen"):
            return self.rollout.generate(version=self.step)

    def update(self, experience: Experience, advantages: dict[Key, float]) -> Metrics:
        groups = self.config.actor.mini_batch_size or self.config.data.batch_size
        dp_size, skips = self.actor.mesh.dp_size, self.config.skips_zero_advantage
        updates = cut_updates(experience, advantages, groups, dp_size, skips)
        for update in updates[1:]:  # the first one meets the old policy itself
            with self.timed("old_log_prob"):
                self.actor.compute_log_probs(update, into="old_log_probs")
        if self.reference:
            with self.timed("ref"):
                for update in updates:
                    self.reference.compute_log_probs(update, into="ref_log_probs")
        lr = learning_rate(self.config.actor, self.step + 1, self.job.steps)
        with self.timed("update_actor"):
            stats = merge(part for update in updates for part in self.actor.update(update, lr))
        return metrics.actor_metrics(stats, len(updates), lr)

    def hand_over_to_engine(self) -> None:
        with self.timed("update_weights"):
            self.handover.to_engine()

    def hand_over_to_trainer(self) -> None:
        with self.timed("update_weights"):
            self.handover.to_trainer()

    def close_step(self) -> None:
        """Evaluate and save where due, and log. A resumed run does this again for its last step."""
        trainer = self.config.trainer
        is_evaluated = any(name.startswith("val-core/") for name in self.results)
        if not is_evaluated and (
            self.step in (0, self.job.steps) or self.is_at(trainer.eval_every)
        ):
            self.results |= self.evaluate()
        timings = self.timed.take()
        self.results |= timings | metrics.performance_metrics(
            self.results, timings, self.job.world, self.matmul_rate
        )
        if self.is_at(trainer.save_every) or (trainer.save_every and self.step == self.job.steps):
            self.save()
        self.folder.log(self.step, self.results | self.timed.take())

    def is_at(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def evaluate(self) -> Metrics:
        prompts, rollout = self.job.validation, self.config.rollout
        if not prompts:
            return {}
        self.hand_over_to_engine()
        with self.timed("testing"):
            answers = self.rollout.sample(
                prompts, range(len(prompts)), self.step, rollout.val_n, rollout.val_temperature
            )
        return metrics.validation_metrics(answers.summaries, prompts) if answers else {}

    def save(self) -> None:
        if not self.is_saved:
            with self.timed("save_checkpoint"):
                self.handover.to_trainer()
                saving.save(self.job, self.actor, self.rollout, self.step, self.results)
            self.is_saved = True

    def close_run(self) -> None:
        if reason := self.stop.agreed():
            self.save()
            self.stop.clear()
            self.job.world.say(
                f"stopped after step {self.step} and saved: {reason}. The same command goes on."
            )
            return
        self.handover.to_trainer()
        tensors, target = self.actor.weights(), self.job.output_dir / "hf"
        with self.timed("export"):
            if self.folder.writes:
                write_model(target, self.job.spec, self.job.text.tokenizer, tensors)
            deque(tensors, maxlen=0)  # the other ranks take part in gathering them
        self.job.world.say(f"wrote the trained model to {target}")
