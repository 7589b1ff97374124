"""Builds a job from its config: the model's description, and the tasks with their prompts.

`load_job` goes through the parts in order, the quickest to reveal a user's mistake first. It loads
no weights. engines.py then starts Megatron and vLLM for the job.
"""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from megarl.algorithms import find_algorithm
from megarl.algorithms.base import Algorithm, Needs
from megarl.checkpoint.migrations.rows import continued
from megarl.config import Config, RolloutConfig, naming_task, task_weights
from megarl.config.lengths import LengthLimits, length_limits
from megarl.data.loading import make_prompts
from megarl.distributed import device
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.envs.base import Environment
from megarl.inputs import (
    RowUse,
    ScriptObjects,
    Split,
    TaskInputs,
    open_task_environment,
    read_inputs,
)
from megarl.judge.judges import Judges, ranks_beside_leader
from megarl.judge.model import find_judges
from megarl.model_checks import check_model, load_teacher
from megarl.models import adapter_start, vision
from megarl.models.files import find_model
from megarl.models.overrides import overridden, source_of
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.renderers.checks import check_renderer
from megarl.rewards.reward import Reward
from megarl.rollout.sampling import Sampling, make_sampling
from megarl.tasks.task import Task

if TYPE_CHECKING:
    from megarl.checkpoint.format import Manifest


@dataclass(frozen=True)
class Prompting:
    """Holds one task's chat renderer, environment, length limits and sampling settings."""

    renderer: Renderer
    environment: Environment
    limits: LengthLimits
    sampling: Sampling


@dataclass
class Job:
    """A checked config with all that it names, ready for a trainer and an engine to be started.

    Attributes:
        spec: the model as its files describe it.
        prompting: by the run's own keys, for prompts that a script brings.
        judges: the chat models that its rewards call, which are not started yet.
        validation_tasks: a copy of each task that has validation rows, with their reward.
        weights: each task's share of the prompts.
        remarks: what the user should know, for example of rows that were left out.
    """

    config: Config
    world: World
    algorithm: type[Algorithm]
    needs: Needs
    spec: ModelSpec
    prompting: Prompting
    judges: Judges
    inputs: list[TaskInputs] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    validation_tasks: list[Task] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        return device.dtype(self.config.model.dtype)

    @property
    def actor_spec(self) -> ModelSpec:
        """The description of the model as it is trained, with its LoRA adapters."""
        return with_adapters(self.spec, self.config)

    @property
    def rewards(self) -> list[Reward]:
        """The rewards of all tasks, for training and validation, each once."""
        tasks = (*self.tasks, *self.validation_tasks)
        return list(dict.fromkeys(task.reward for task in tasks if task.reward))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The end-of-turn token ids of all the job's tasks, which exported models also stop at."""
        renderers = [self.prompting.renderer, *(task.renderer for task in self.tasks)]
        return tuple(sorted({token for renderer in renderers for token in renderer.stop_ids}))

    @property
    def model_folders(self) -> dict[str, Path]:
        """The folders of all models that the job reads, by the keys that name them."""
        folders = {"model.path": source_of(self.spec)}
        adapter = self.actor_spec.lora_start
        if adapter:
            folders["model.lora.adapter"] = adapter
        for inputs, task in zip(self.inputs, self.tasks, strict=True):
            if task.teacher:
                folders[f"{inputs.prefix}algorithm.teacher"] = task.teacher.folder
        return folders | {model.key: model.folder for model in self.judges.models}

    def begin_run(self, steps: int, logs: Path) -> None:
        """Tell the rewards the run's number of steps, and send what users' code prints to files."""
        for reward in self.rewards:
            reward.steps = steps
        users: list[Reward | Environment] = [*self.rewards, *(t.environment for t in self.tasks)]
        for code in users:
            code.log = logs / f"{code.key}.rank_{self.world.rank}.log"
        for judge in self.judges.members:
            judge.log = logs / f"{judge.model.key}.rank_{self.world.rank}.log"


@contextlib.contextmanager
def load_job(
    config: Config,
    world: World,
    objects: ScriptObjects | None = None,
    resumed: "Manifest | None" = None,
    *,
    needs_weights: bool = True,
    rows: RowUse | Literal["none"] = "training",
) -> Iterator[Job]:
    """This context manager loads and checks all that a config names, on all ranks together.

    Leaving the context ends the worker processes of rewards and environments, and the judges.

    Args:
        objects: rows and functions that a script passes in place of files.
        resumed: the manifest of the checkpoint that the run goes on from.
        needs_weights: if false, a model's config and tokenizer are enough.
        rows: with "each once" a task has its validation rows, or else its training rows, in the
            order of the files. With "none" the job has no tasks, since a script brings prompts.
    """
    objects = objects or ScriptObjects()
    algorithm = find_algorithm(config.algorithm.name)
    needs = algorithm.needs(config)
    with contextlib.ExitStack() as stack:
        with failing_together(world):
            algorithm.check_code(config)
        judges = Judges(world, config)
        stack.callback(judges.close)  # after the rewards that may still call them
        inputs = []
        if rows != "none":
            inputs = read_inputs(config, needs, world, stack, objects, resumed, rows)
        with failing_together(world):
            config.model.lora = adapter_start.settled(config.model.lora)
            spec = describe_model(config, inputs, needs_weights, stack)
            check_model(config, with_adapters(spec, config), spec, needs, needs_weights, world)
            promptings = []
            for each in inputs:
                with naming_task(config, each.name):
                    promptings.append(_prompting(each.config, needs, spec, each.environment))
            if config.tasks or not inputs:
                environment = open_task_environment(config, needs, objects)
                stack.callback(environment.close)
                own = _prompting(config, needs, spec, environment)
            else:
                own = promptings[0]
            if not inputs:
                own.environment.check()
                own.environment.prepare(own.renderer, None)

        job = Job(config, world, algorithm, needs, spec, own, judges, inputs)
        _add_judges(job, needs_weights)
        for task_inputs, prompting in zip(inputs, promptings, strict=True):
            _add_task(job, task_inputs, prompting, resumed, needs_weights)
        weights = task_weights(config)
        job.weights = [weights[t.name] if weights else t.prompts.epoch_size for t in job.tasks]
        if world.rank % config.rollout.tensor_parallel:  # only a replica's leader plays episodes
            for reward in job.rewards:
                reward.stop_processes()
            for task in job.tasks:
                task.environment.stop_processes()
        yield job


def _has_images(inputs: list[TaskInputs]) -> bool:
    splits = (split for task in inputs for split in (task.training, task.validation))
    return any(split.rows.has_images for split in splits if split)


def describe_model(
    config: Config, inputs: list[TaskInputs], needs_weights: bool, stack: contextlib.ExitStack
) -> ModelSpec:
    """Describe the model at `model.path`, with its vision tower if images may come."""
    spec = find_model(config.model.path, needs_weights, config.model.implementation)
    if config.model.overrides:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="megarl-model-"))
        spec = overridden(spec, config.model.overrides, Path(folder))
    may_get_images = not inputs or any(task.config.rollout.has_environment for task in inputs)
    return vision.settled(spec, config.model, lambda: _has_images(inputs), may_get_images)


def with_adapters(spec: ModelSpec, config: Config) -> ModelSpec:
    """Describe a model as the run trains it: with any LoRA adapters, and any frozen tower."""
    lora = config.model.lora
    return replace(
        spec.with_adapters(lora.rank, lora.alpha),
        lora_experts=bool(lora.rank and lora.experts and spec.experts),
        lora_start=Path(lora.adapter).expanduser().resolve() if lora.adapter else None,
        freezes_tower=not config.model.vision.train,
    )


def _prompting(
    config: Config, needs: Needs, spec: ModelSpec, environment: Environment
) -> Prompting:
    rollout = config.rollout
    prompt_limit = config.data.max_prompt_length
    if not needs.engine:  # whole conversations are read, and only their total length is limited
        rollout = RolloutConfig(max_total_length=rollout.max_total_length)
        prompt_limit = None
    limits = length_limits(rollout, prompt_limit, spec.context, spec.default_context)
    renderer = Renderer(spec, config.data)
    renderer.tools = environment.tool_schemas or None
    check_renderer(renderer, rollout.stop if needs.engine else None)
    sampling = make_sampling(rollout, limits, renderer, environment, config.trainer.seed)
    return Prompting(renderer, environment, limits, sampling)


def _add_judges(job: Job, needs_weights: bool) -> None:
    """Check the judges that the job's rewards call, and give each such reward its own."""
    rewards = {reward: task.name for task in job.inputs for reward in task.rewards}
    job.remarks += [remark for reward in rewards for remark in reward.remarks]
    callers = {reward: task for reward, task in rewards.items() if reward.calls_judge}
    if not callers:
        return
    node_size = ranks_beside_leader(job.world, job.config.rollout.tensor_parallel)
    with failing_together(job.world):
        models = find_judges(job.config, callers.values(), node_size)
        for reward, task in callers.items():
            reward.judge = job.judges.judge_for(models[task])
        if needs_weights:
            for model in job.judges.models:
                model.fetch_weights()


def _add_task(
    job: Job,
    inputs: TaskInputs,
    prompting: Prompting,
    resumed: "Manifest | None",
    needs_weights: bool,
) -> None:
    """Tokenize one task's rows, and add it to the job for training and for validation."""
    config = inputs.config
    task = _tokenized(job, inputs, inputs.training, prompting)
    if resumed:
        task = _with_resumed_rows(job, task, inputs, prompting, resumed)
    tasks = [task]
    if inputs.validation:
        validation = _tokenized(job, inputs, inputs.validation, prompting)
        sampling = validation_sampling(validation, config.rollout)
        tasks.append(replace(validation, sampling=sampling))

    with failing_together(job.world), naming_task(job.config, inputs.name):
        inputs.environment.prepare(prompting.renderer, task.prompts)
        grade = job.algorithm.grader(config, prompting.limits.response)
        teacher = None
        if job.needs.teacher:
            longest = max(each.longest_sequence for each in tasks)
            has_images = _has_images([inputs])
            teacher = load_teacher(
                config, job.spec, prompting.renderer, longest, has_images, needs_weights
            )
    job.tasks.append(replace(task, grade=grade, teacher=teacher))
    job.validation_tasks += [replace(each, teacher=teacher) for each in tasks[1:]]
    job.remarks += [remark for each in tasks for remark in each.prompts.remarks]


def _with_resumed_rows(
    job: Job, task: Task, inputs: TaskInputs, prompting: Prompting, resumed: "Manifest"
) -> Task:
    """Give a resumed task the rows that its run began with, if other rows are now filtered out."""
    if not job.config.tasks:
        task = replace(task, prompts=continued(task.prompts, resumed, job.remarks.append))
    # A run that began with another reward has trained on labels that this one leaves out.
    rows = copy.copy(inputs.training.rows)
    rows.left_out = {
        reason: numbers
        for reason, numbers in rows.left_out.items()
        if not reason.startswith("whose label")
    }
    if task.prompts.fingerprint in resumed.data or rows.left_out == inputs.training.rows.left_out:
        return task
    whole = _tokenized(job, inputs, replace(inputs.training, rows=rows), prompting)
    if whole.prompts.fingerprint not in resumed.data:
        return task
    job.remarks.append("note: rows whose label is no answer stay, since the run began with them")
    return whole


def _tokenized(job: Job, inputs: TaskInputs, split: Split, prompting: Prompting) -> Task:
    limits = prompting.limits
    prompts = make_prompts(
        split.key,
        split.rows,
        inputs.config.data,
        prompting.renderer,
        limits.prompt if job.needs.engine else limits.total,
        job.world,
        is_training=split.is_for_training,
        seed=job.config.trainer.seed,
    )
    return Task(
        name=inputs.name,
        prompts=prompts,
        renderer=prompting.renderer,
        environment=inputs.environment,
        reward=split.reward,
        sampling=prompting.sampling,
    )


def validation_sampling(task: Task, rollout: RolloutConfig) -> Sampling:
    """Return a task's sampling settings with the `rollout.val_` keys applied."""
    sampling = replace(task.sampling, n=rollout.val_n)
    if not task.is_scored:  # then a divergence is measured, which needs the trained distribution
        return sampling
    return replace(
        sampling,
        temperature=rollout.val_temperature,
        top_k=max(rollout.val_top_k, 0),
        top_p=rollout.val_top_p,
    )
