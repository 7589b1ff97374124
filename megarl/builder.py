"""Everything that a run needs and that can be checked before a model is loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from megarl.algorithms import custom
from megarl.config import Config
from megarl.config.loading import user_functions
from megarl.data.prompts import Prompts, fitting_prompts, measure
from megarl.data.rows import read_data
from megarl.distributed import device
from megarl.distributed.mesh import Mesh
from megarl.distributed.world import World
from megarl.envs import tools
from megarl.envs.environment import Environment
from megarl.models.files import WeightReader, find_model
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.renderers.observations import ObservationEncoder
from megarl.rewards.scorer import Scorer
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.engine_kwargs import check_engine_kwargs
from megarl.rollout.episodes import Task
from megarl.rollout.sampling import Sampling
from megarl.rollout.worker import RolloutWorker, replica_mesh, training_rules
from megarl.utils.errors import UserError
from megarl.utils.user_code import load_function

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine

DEFAULT_RESPONSE_LIMIT = 512


@dataclass
class Job:
    config: Config
    world: World
    spec: ModelSpec
    task: Task
    sampling: Sampling
    prompts: Prompts
    validation: Prompts | None
    functions: dict[str, Callable[..., Any]]  # the user's advantage and loss, by key

    @property
    def text(self) -> Renderer:
        return self.task.text

    @property
    def actor_spec(self) -> ModelSpec:
        return self.spec.with_adapters(self.config.model.lora.rank, self.config.model.lora.alpha)

    @property
    def dtype(self) -> torch.dtype:
        return device.dtype(self.config.model.dtype)

    @property
    def output_dir(self) -> Path:
        return Path(self.config.trainer.output_dir).expanduser()

    @property
    def steps(self) -> int:
        trainer, batch_size = self.config.trainer, self.config.data.batch_size
        return trainer.steps or math.ceil(trainer.epochs * len(self.prompts) / batch_size)

    @property
    def engine_sleeps(self) -> bool:
        rollout = self.config.rollout
        automatic = device.sleep_frees_memory() and not rollout.partial.keep_kv
        return automatic if rollout.sleep is None else rollout.sleep

    @property
    def trainer_offloads(self) -> bool:
        automatic = self.engine_sleeps and device.sleep_frees_memory()
        return automatic if self.config.actor.offload is None else self.config.actor.offload

    def engine_arguments(self, sleeps: bool = False) -> dict[str, object]:
        rollout = self.config.rollout
        longest = max(prompts.longest for prompts in (self.prompts, self.validation) if prompts)
        sampling = self.sampling
        longest += sampling.response_limit + (sampling.max_turns - 1) * sampling.observation_limit
        max_length = min(longest, sampling.total_limit)
        requests = training_rules(self.config).in_flight * rollout.n
        requests = max(requests, len(self.validation or ()) * rollout.val_n)
        arguments = engine_arguments(
            self.spec,
            rollout,
            self.dtype,
            max_length,
            requests,
            sleeps,
            self.trainer_offloads,
            replicas=max(self.world.size // rollout.tensor_parallel, 1),
        )
        timeouts = ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds")
        return arguments | dict.fromkeys(timeouts, math.ceil(self.config.trainer.timeout_s))

    def start_rollout(self, from_files: bool) -> tuple["VllmEngine", RolloutWorker]:
        """An engine that reads no weights from files gets them from a trainer, and may sleep."""
        from megarl.rollout.engine import VllmEngine

        arguments = self.engine_arguments(sleeps=self.engine_sleeps and not from_files)
        with_log_probs = self.config.rollout.calculate_log_probs
        engine = VllmEngine(self.spec, arguments, with_log_probs, from_files)
        return engine, self.rollout_worker(replica_mesh(self.world, engine.replica_ranks), engine)

    def rollout_worker(self, mesh: Mesh, engine: "VllmEngine") -> RolloutWorker:
        return RolloutWorker(mesh, engine, self.config, self.prompts, self.task, self.sampling)


def prepare(config: Config, world: World, needs_weights: bool = True) -> Job:
    """All ranks call this together."""
    rollout = config.rollout
    check_engine_kwargs(rollout)
    scorer = Scorer(config.reward)
    environment = Environment(rollout) if config.has_environment else None
    for workers in (scorer, environment):
        if workers and world.rank == 0:
            workers.check()
    functions = {
        key: load_function(key, reference, custom.ARGUMENTS[key])
        for key, reference in user_functions(config)
        if key in custom.ARGUMENTS
    }
    rows = read_data(config)

    spec = find_model(config.model.path, needs_weights)
    _check_layout(config, spec)
    _check_device(config)
    if needs_weights:
        WeightReader(spec)
    text = load_text(config, spec)
    task = Task(text, scorer, environment, ObservationEncoder(text) if environment else None)
    total, response, prompt = length_limits(config, spec)
    sampling = Sampling(
        rollout.n,
        rollout.temperature,
        response,
        total,
        text.stop_ids,
        config.trainer.seed,
        max_turns=rollout.max_turns if environment else 1,
        observation_limit=rollout.max_observation_length,
    )

    prompts = {}
    for key in rows:
        lengths = world.all_gather(measure(rows[key], text, world.rank, world.size))
        prompts[key] = fitting_prompts(
            config, key, rows[key], text, prompt, np.concatenate(lengths)
        )
        if dropped := prompts[key].too_long:
            world.say(f"{key}: dropped {dropped} of {len(rows[key])} prompts over {prompt} tokens")
    world.barrier()  # no rank loads a model while another has found a mistake
    training, validation = prompts["data.train_files"], prompts.get("data.val_files")
    return Job(config, world, spec, task, sampling, training, validation, functions)


def load_text(config: Config, spec: ModelSpec) -> Renderer:
    text = Renderer(spec)
    if config.rollout.tools:
        schemas = list(map(tools.schema, tools.load(config.rollout.tools).values()))
        text.present_tools(schemas, tools.describe(schemas))
    return text


def _check_layout(config: Config, spec: ModelSpec) -> None:
    spec.check_tensor_parallel("actor.tensor_parallel", config.actor.tensor_parallel)
    spec.check_tensor_parallel("rollout.tensor_parallel", config.rollout.tensor_parallel)
    actor = config.actor
    spec.stage_sizes(actor.stages)
    if spec.heads % (actor.tensor_parallel * actor.context_parallel):
        raise UserError(
            f"actor.tensor_parallel={actor.tensor_parallel} x actor.context_parallel="
            f"{actor.context_parallel} does not divide this model's {spec.heads} attention heads"
        )
    if not spec.experts and (actor.expert_parallel > 1 or actor.moe_balance_coef):
        key = "expert_parallel" if actor.expert_parallel > 1 else "moe_balance_coef"
        raise UserError(f"actor.{key} needs a model with experts, and this one is dense")
    if spec.experts % actor.expert_parallel:
        raise UserError(
            f"actor.expert_parallel={actor.expert_parallel} does not divide this model's "
            f"{spec.experts} experts"
        )
    if (sizes := device.engine_head_sizes()) and spec.head_dim not in sizes:
        raise UserError(
            f"model.path: vLLM has no attention kernel for head_dim={spec.head_dim} on this "
            f"device, only for {', '.join(map(str, sizes))}"
        )


def _check_device(config: Config) -> None:
    if config.rollout.cuda_graphs and not device.is_gpu():
        raise UserError("rollout.cuda_graphs=true needs a GPU. Leave the key unset.")
    dtype = device.dtype(config.model.dtype)
    if config.actor.transformer_engine and not device.has_transformer_engine(dtype):
        raise UserError(
            "actor.transformer_engine=true needs a GPU, bfloat16 and the transformer_engine "
            "package. Left unset, it is used wherever all three are there."
        )


def length_limits(config: Config, spec: ModelSpec) -> tuple[int, int, int]:
    """Of the whole sequence, the response and the prompt."""
    total = config.rollout.max_total_length or spec.context
    if total > spec.context:
        raise UserError(
            f"rollout.max_total_length={total} is more than the model's context, {spec.context}"
        )
    response = config.rollout.max_response_length or min(DEFAULT_RESPONSE_LIMIT, total // 2)
    prompt = config.data.max_prompt_length or total - response
    for key, limit in {
        "rollout.max_response_length": response,
        "data.max_prompt_length": prompt,
    }.items():
        if limit >= total:
            raise UserError(
                f"{key}={limit} leaves no room in a sequence of {total} tokens "
                "(rollout.max_total_length, by default the model's context). Lower it."
            )
    if (config.algorithm.overlong_buffer or 0) > response:
        raise UserError(f"algorithm.overlong_buffer is more than the response limit, {response}")
    return total, response, prompt
