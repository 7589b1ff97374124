"""The training loop."""

import signal

from megarl.builder import Job
from megarl.checkpoint import saving
from megarl.checkpoint.resume import Resume
from megarl.distributed.stop_signal import StopSignal
from megarl.learners.credit import Estimator
from megarl.learners.roles import Roles
from megarl.observability import metrics
from megarl.observability.metrics import Metrics, PhaseTimer
from megarl.observability.run_folder import RunFolder
from megarl.training.engine import start_megatron
from megarl.types import Rollout
from megarl.weight_sync.colocated import ColocatedWeightSync


class Trainer:
    """Every rank builds one and runs the same loop."""

    def __init__(
        self, job: Job, folder: RunFolder, stop: StopSignal, resume: Resume | None
    ) -> None:
        self.job, self.folder, self.stop, self.timed = job, folder, stop, PhaseTimer(job.world)
        config = self.config = job.config
        self.matmul_rate = metrics.matmul_rate(job.world, job.dtype, seconds=0.2)

        # The engine comes first: it sizes its cache by the memory that it finds free.
        engine, self.rollout = job.start_rollout(from_files=False)
        self.rollout.wants_halt = stop.noticed
        if job.engine_sleeps:
            engine.sleep()

        mesh = start_megatron(job.world, config.actor, config.trainer.seed)
        roles = self.roles = Roles(job, mesh, self.timed)
        own, limit = job.functions.get("algorithm.advantage"), job.sampling.response_limit
        self.estimator = Estimator(mesh, config, limit, own)
        self.handover = ColocatedWeightSync(
            engine, roles.actor, roles.others, job.engine_sleeps, job.trainer_offloads
        )

        self.step = 0  # the number of finished steps, which is the policy's version
        self.results: Metrics = {}  # of that step
        self.is_saved = True
        if resume:
            saving.restore(resume, roles, self.rollout)
            self.step, self.results = resume.manifest.step, resume.manifest.metrics
        stop.listen_for(signal.SIGTERM)  # until here there was nothing to save

    def fit(self) -> None:
        self.close_step()
        while self.step < self.job.steps and not self.stop.agreed():
            with self.timed("step"):
                self.hand_over_to_engine()
                experience = self.generate()  # answers are scored while others still decode
                if experience is None:
                    break
                self.hand_over_to_trainer()
                credit = self.estimator.by_sample(experience.summaries)
                updates = self.roles.prepare(experience, credit.advantages)
                credit = self.estimator.by_token(updates, credit)
                self.results = self.roles.update(updates, self.step + 1)
            self.step += 1
            self.results |= metrics.batch_metrics(experience, credit)
            self.folder.keep_samples(self.step, experience, credit)
            self.close_step()

    def generate(self) -> Rollout | None:
        self.is_saved = False
        with self.timed("gen"):
            return self.rollout.generate(version=self.step)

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
        is_due = self.step == self.job.steps or self.is_at(trainer.eval_every)
        if not is_evaluated and (is_due if self.step else trainer.eval_at_start):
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
                saving.save(self.job, self.roles, self.rollout, self.step, self.results)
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
        with self.timed("export"):
            self.folder.write_model(self.roles.actor.weights())
            if self.config.model.lora.rank:
                self.folder.write_adapter(self.roles.actor.unmerged_weights())
