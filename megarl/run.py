"""`megarl.train`: puts a run together from the `Builder`'s parts, and takes it to its end."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.builder import Builder
from megarl.checkpoint.manager import CheckpointManager
from megarl.checkpoint.resume import RunIdentity, check_belongs, find_resume
from megarl.checkpoint.saving import Checkpointer
from megarl.config import Config
from megarl.config.checks import check_training, ineffective_keys
from megarl.config.loading import flatten, validated
from megarl.data.rows import TRAIN, VALIDATION
from megarl.distributed.runtime import failing_together, library_call, shared_world
from megarl.distributed.shutdown import ShutdownRequest
from megarl.formulas import custom
from megarl.formulas.objectives import OBJECTIVES
from megarl.learners.base import Learner
from megarl.learners.distill import Distillation
from megarl.learners.estimator import AdvantageEstimator
from megarl.learners.on_policy import Sampler
from megarl.learners.policy_gradient import PolicyGradient
from megarl.learners.sft import DemonstrationStream, SupervisedFineTuning
from megarl.models.files import write_description
from megarl.models.overrides import source_of
from megarl.models.reader import WeightReader
from megarl.observability.banner import announce, trainer_layout
from megarl.observability.best import BestModel
from megarl.observability.folder_lock import locked
from megarl.observability.metrics import Throughput
from megarl.observability.run_folder import WORKER_LOGS, RunFolder
from megarl.observability.samples import SampleLog
from megarl.observability.trackers import Trackers
from megarl.policy import Policy
from megarl.trainer import Callback, Trainer
from megarl.types import Metrics
from megarl.utils.errors import UserError
from megarl.utils.user_code import GIVEN_OBJECT, pickled


@dataclass(frozen=True)
class Result:
    """What `train` returns. A finished run's model is in `output_dir / "hf"`."""

    metrics: Metrics  # of the last step; metrics.jsonl has all
    output_dir: Path
    step: int  # the number of finished steps


@library_call()
def train(
    config: Config,
    train_data: Iterable[Any] | None = None,
    val_data: Iterable[Any] | None = None,
    reward: Callable[..., Any] | Sequence[Callable[..., Any] | str] | None = None,
    environment: Callable[..., Any] | None = None,
    callbacks: Sequence[Callback] = (),
    agent: Callable[..., Any] | None = None,
) -> Result:
    """Do what `megarl train` does, on every rank of torchrun or alone in plain Python.

    Args:
        config: from `load_config`. Each further argument replaces the key that it stands for.
        train_data, val_data: rows as dicts, in a list or a `datasets.Dataset`.
        reward, environment, agent: as for `reward.function`, `rollout.environment` and
            `rollout.agent`. They run in worker processes, on copies of the variables that they use.
            `reward` may be a list.
        callbacks: each is called with a step's number and metrics, on every rank. One that
            returns True ends the run with a checkpoint and the exported model.
    """
    started, config = time.time(), validated(config)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions f(step, metrics)")
    records = {k: v for k, v in {TRAIN: train_data, VALIDATION: val_data}.items() if v is not None}
    given = {"reward.function": reward, "rollout.environment": environment, "rollout.agent": agent}
    functions = {key: pickled(key, value) for key, value in given.items() if value is not None}
    for key in (*records, *functions):
        section, name = key.split(".")
        setattr(getattr(config, section), name, [GIVEN_OBJECT] if key in records else GIVEN_OBJECT)
    if isinstance(reward, list | tuple):
        config.reward.function = [GIVEN_OBJECT] * len(reward)
    world = shared_world(config.trainer.timeout_s)
    check_training(config, world.size)
    return run(Builder(config, world, records, functions), started, callbacks)


def run(builder: Builder, started: float, callbacks: Sequence[Callback] = ()) -> Result:
    """`trainer.time_limit_s` counts from the Unix time `started`."""
    config, world = builder.config, builder.world
    output_dir, limit = Path(config.trainer.output_dir).expanduser(), config.trainer.time_limit_s
    with ShutdownRequest(world, output_dir, limit and started + limit) as stop, builder:
        remarks = builder.prepare()
        with training(builder, stop, callbacks, remarks) as trainer:
            trainer.fit()
            _finish(trainer)
    return Result(trainer.metrics, output_dir, trainer.step)


@contextlib.contextmanager
def training(
    builder: Builder,
    stop: ShutdownRequest,
    callbacks: Sequence[Callback],
    remarks: list[str] | None = None,
) -> Iterator[Trainer]:
    """A trainer that is ready to `fit`: its folder is open, and any checkpoint is loaded."""
    config, world = builder.config, builder.world
    output_dir = Path(config.trainer.output_dir).expanduser()
    checkpoints, models = (
        _checkpointer(builder, output_dir),
        {"model.path": source_of(builder.spec)},
    )
    if adapter := builder.actor_spec.lora_start:
        models["model.lora.adapter"] = adapter
    if builder.teacher_spec:
        models["algorithm.teacher"] = builder.teacher_spec.folder
    folder = RunFolder(world, output_dir, checkpoints.manager, config)
    with contextlib.ExitStack() as stack:
        with failing_together(world):
            if world.rank == 0:
                stack.enter_context(locked(output_dir))
            folder.check(models)
        if remarks is not None:
            announce(world, ineffective_keys(config), remarks)
        if resume := find_resume(world, checkpoints.manager, config.trainer.resume):
            builder.go_on_from(resume.manifest)
        with failing_together(world):
            if resume and world.rank == 0:
                check_belongs(resume, checkpoints.identity, world.say)
            folder.open(
                resume, builder.steps, lambda: Trackers(config.trainer, flatten(config), output_dir)
            )
        builder.log_workers_to(output_dir / WORKER_LOGS)
        world.say(banner(builder, world.size))
        with folder, Policy(builder) as policy:
            trainer = _trainer(builder, policy, checkpoints, folder, stop, callbacks)
            if resume:
                trainer.restore(resume)
            stop.listen_for(signal.SIGTERM)  # until here there was nothing to save
            yield trainer


def make_learner(builder: Builder, policy: Policy) -> Learner:
    """The algorithm that `algorithm.name` names, with the further models that it needs."""
    config, algorithm, validation = builder.config, builder.algorithm, builder.data.get(VALIDATION)
    common = policy, config.actor, builder.steps
    if algorithm.name == "sft":
        rows, batch_size = builder.data[TRAIN], config.data.batch_size
        stream = DemonstrationStream(rows, builder.renderer, builder.world, batch_size)
        return SupervisedFineTuning(*common, stream, validation)

    # The engine starts before the further models, while most of the device is free.
    worker, is_scored = policy.rollout_worker(synced=False), builder.is_scored
    # Without scores, validation measures the reverse KL, which needs the trained distribution.
    own = ("n", "temperature", "top_k", "top_p") if is_scored else ("n",)
    sampling = {name: getattr(config.rollout, f"val_{name}") for name in own}
    validate = validation and functools.partial(builder.runner, validation, is_scored, **sampling)
    reference = None
    if algorithm.has_reference:  # with its LoRA adapters switched off, the policy is its own
        reference = policy if config.model.lora.rank else policy.add_model(builder.spec)
    own_loss = builder.functions.get("algorithm.loss")
    objective = custom.objective(own_loss) if own_loss else OBJECTIVES[algorithm.loss]
    sampler = Sampler(builder.stream(worker), validate or None)
    on_policy = *common, algorithm, objective, sampler, reference
    if teacher := builder.teacher_spec:
        return Distillation(*on_policy, teacher=policy.add_model(teacher))

    own_advantage, limit = builder.functions.get("algorithm.advantage"), builder.limits.response
    return PolicyGradient(
        *on_policy,
        estimator=AdvantageEstimator(policy.mesh, algorithm, limit, own_advantage),
        critic=policy.add_model(builder.spec.with_value_head()) if algorithm.has_critic else None,
        critic_config=config.critic,
        skips_zero_advantage=config.skips_zero_advantage,
    )


def _trainer(
    builder: Builder,
    policy: Policy,
    checkpoints: Checkpointer,
    folder: RunFolder,
    stop: ShutdownRequest,
    callbacks: Sequence[Callback],
) -> Trainer:
    config, world = builder.config, builder.world
    throughput, learner = Throughput(world, builder.dtype), make_learner(builder, policy)
    if builder.algorithm.generates:
        policy.rollout_worker(synced=False).wants_halt = stop.noticed
    samples = SampleLog(
        folder,
        builder.data[TRAIN],
        builder.renderer,
        builder.steps,
        config.trainer.dump_samples,
        replicas=world.size // config.rollout.tensor_parallel,
    )
    metric = config.trainer.keep_best
    best = BestModel(folder, metric, policy.save_pretrained) if metric else None
    return Trainer(
        learner, config.trainer, checkpoints, folder, samples, throughput, stop, callbacks, best
    )


def _checkpointer(builder: Builder, output_dir: Path) -> Checkpointer:
    world, spec = builder.world, builder.spec
    identity = RunIdentity(
        model=functools.cache(lambda: WeightReader(spec).fingerprint()),
        data=lambda: builder.data[TRAIN].fingerprint,
        columns=lambda: builder.data[TRAIN].column_fingerprints,
        read_columns=builder.is_column_read,
        settings=flatten(builder.config),
        dtype=str(builder.dtype).removeprefix("torch."),
    )
    return Checkpointer(
        world,
        CheckpointManager(output_dir / "checkpoints"),
        identity,
        lambda folder: write_description(folder, spec, builder.renderer.tokenizer),
        builder.config.trainer.keep_checkpoints,
    )


def _finish(trainer: Trainer) -> None:
    policy, folder = trainer.learner.policy, trainer.folder
    world = policy.world
    if reason := trainer.stop.agreed():
        trainer.save()
        trainer.stop.remove_stop_file()
        # Under another `resume`, the same command would set this run's checkpoints aside.
        is_same = trainer.config.resume == "auto" or not trainer.checkpoints.manager.published()
        advice = (
            "The same command goes on." if is_same else "To go on, run it with trainer.resume=auto."
        )
        world.say(f"stopped after step {trainer.step} and saved: {reason}. {advice}")
        return
    with policy.timed("export"):
        with folder.exporting("hf", trainer.step) as target:
            policy.save_pretrained(target)
        world.say(f"wrote the trained model to {target}")
        if policy.engine.spec.lora_rank:
            with folder.exporting("adapter", trainer.step) as target:
                policy.save_adapter(target)


def banner(builder: Builder, ranks: int) -> str:
    config, generates = builder.config, builder.algorithm.generates
    batch = f"prompts x {config.rollout.n} samples" if generates else "conversations"
    engine_tp = config.rollout.tensor_parallel
    return (
        f"{config.algorithm.name} on {config.model.path} ({str(builder.dtype).split('.')[-1]}): "
        f"{builder.steps} steps of {config.data.batch_size} {batch}\n"
        f"trainer {trainer_layout(config.actor, ranks, config.model.lora.rank)}, "
        + f"engine TP{engine_tp} x DP{ranks // engine_tp}, " * generates
        + f"output in {config.trainer.output_dir}"
    )
