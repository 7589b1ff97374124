"""Builds a job's parts from the config. Each part gets its own section and the objects it uses.

Parts are built on first use. `prepare` builds all that can reveal a user's mistake before a model
is loaded, the quickest first.
"""

import functools
import math
import sys
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from megarl.config import RolloutConfig
from megarl.config.checks import drop_tensor_parallel
from megarl.data.prompts import Prompts
from megarl.data.rows import TRAIN, VALIDATION
from megarl.distributed import device, installation
from megarl.distributed.runtime import failing_together
from megarl.formulas.advantages import filter_value
from megarl.inputs import Inputs
from megarl.models import adapter_start, fit, vision
from megarl.models.files import find_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.renderers.observations import ObservationEncoder
from megarl.rollout.agents import AgentRunner
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.engine_kwargs import check_engine_kwargs
from megarl.rollout.episodes import EpisodeRunner, Task
from megarl.rollout.instances import InstanceRunner
from megarl.rollout.sampling import Sampling
from megarl.rollout.scheduler import SchedulerRules
from megarl.rollout.stream import RolloutStream, training_rules
from megarl.rollout.turns import TurnRunner
from megarl.rollout.worker import RolloutWorker, replica_mesh
from megarl.utils.errors import UserError
from megarl.weight_sync import WeightSync
from megarl.weight_sync.colocated import ColocatedWeightSync

if TYPE_CHECKING:  # importing vLLM or Megatron takes seconds, and some commands need neither
    from megarl.envs.agent.endpoint import Endpoint
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine


class EngineLoad(NamedTuple):
    """What an engine is sized for."""

    requests: int  # in flight at once, over all replicas
    longest_prompt: int


class Builder(Inputs):
    """Adds the trainer's and the rollout's parts. All ranks call its methods together."""

    def prepare(self) -> list[str]:
        """Check users' code, the data and the models, and tokenize the prompts. Returns remarks."""
        with failing_together(self.world):
            if self.world.rank == 0:
                _ = [workers.description for workers in (self.scorer, self.environment) if workers]
            _ = self.functions, self.rows
            self.check_model()
            lengths = {key: self.measure(rows) for key, rows in self.rows.items()}
        self._lengths = {
            k: np.concatenate(self.world.all_gather(own)) for k, own in lengths.items()
        }
        with failing_together(self.world):
            self.data = {key: self.prompts(key, each) for key, each in self._lengths.items()}
            _ = self.teacher_spec
            remarks = self.check_rendering(next(iter(self.data.values())))
        if self.scorer:
            self.scorer.steps = self.steps if TRAIN in self.data else 0
        if self.world.rank % self.config.rollout.tensor_parallel:
            for workers in filter(None, (self.scorer, self.environment)):
                workers.stop_processes()  # only a replica's leader runs episodes
        return [*(remark for prompts in self.data.values() for remark in prompts.remarks), *remarks]

    def close(self) -> None:
        super().close()
        if "endpoint" in vars(self):
            self.endpoint.close()

    # The models.

    @cached_property
    def teacher_spec(self) -> ModelSpec | None:
        if not (path := self.algorithm.teacher):
            return None
        try:
            teacher = find_model(path, with_weights=False)
            tokenizers = Renderer(teacher).tokenizer, self.renderer.tokenizer
            longest = self.longest_sequence(self.engine_load.longest_prompt)
            fit.check_teacher(teacher, self.spec, tokenizers, longest)
            teacher = vision.for_teacher(teacher, self.spec, self.has_images)
            fit.check_layout(teacher, self.config.actor)
            if self.needs_weights:
                WeightReader(find_model(path))
        except UserError as error:
            raise UserError(
                f"algorithm.teacher: {str(error).removeprefix('model.path: ')}"
            ) from None
        return teacher

    def check_model(self) -> None:
        actor, spec = self.config.actor, self.spec
        fit.check_layout(spec, actor)
        fit.check_expert_keys(spec, actor)
        if actor.transformer_engine and not device.has_transformer_engine(self.dtype):
            raise UserError(
                "actor.transformer_engine=true needs a GPU, bfloat16 and the transformer_engine "
                "package. Left unset, it is used wherever all three are there."
            )
        if self.algorithm.generates:
            _check_engine(spec, self.config.rollout)
        if self.needs_weights:
            WeightReader(spec)
        if self.actor_spec.lora_experts and actor.grouped_gemm:
            raise UserError("experts with adapters run one by one. Leave actor.grouped_gemm unset.")
        adapter_start.check(self.actor_spec, self.world.say)
        if (self.algorithm.overlong_buffer or 0) > (limit := self.limits.response):
            raise UserError(f"algorithm.overlong_buffer is more than the response limit, {limit}")

    def train_engine(self, spec: ModelSpec) -> "TrainEngine":
        """One Megatron model, at the actor's layout."""
        from megarl.training.engine import TrainEngine
        from megarl.training.nucleus import Truncation
        from megarl.training.parallel import start_megatron

        actor, seed = self.config.actor, self.config.trainer.seed
        rollout = self.config.rollout if self.algorithm.generates else RolloutConfig()
        temperature = rollout.temperature or 1.0
        cut = Truncation(rollout.top_k, rollout.top_p) if rollout.temperature else None
        mesh = start_megatron(self.world, actor, seed)
        actor = self.config.critic.over(actor) if spec.values else actor
        return TrainEngine(mesh, spec, actor, self.dtype, temperature, seed, cut)

    # The rollout.

    @cached_property
    def endpoint(self) -> "Endpoint":
        from megarl.envs.agent.endpoint import Endpoint

        assert self.environment
        names = self.config.model.path, self.config.data.system_prompt
        return Endpoint(self.environment, self.parser, self.encoder, *names, self.world.rank == 0)

    @cached_property
    def sampling(self) -> Sampling:
        rollout = self.config.rollout
        return Sampling(
            rollout.n,
            rollout.temperature,
            self.limits.response,
            self.limits.total,
            self.renderer.stop_ids,
            self.config.trainer.seed,
            max_turns=rollout.max_turns if self.environment else 1,
            observation_limit=rollout.max_observation_length,
            stop=tuple(rollout.stop),
            prompt_limit=self.limits.prompt,
            top_k=max(rollout.top_k, 0),
            top_p=rollout.top_p,
            filter_value=functools.partial(filter_value, self.algorithm, self.limits.response),
        )

    def longest_sequence(self, longest_prompt: int) -> int:
        is_open = self.is_stateful  # its prompts are not known in advance
        return self.limits.total if is_open else self.sampling.longest_sequence(longest_prompt)

    @cached_property
    def encoder(self) -> ObservationEncoder:
        return ObservationEncoder(self.renderer)

    def runner(self, prompts: Prompts, is_scored: bool, **sampling: Any) -> EpisodeRunner:
        task = Task(self.renderer, self.scorer if is_scored else None, self.environment)
        common = prompts, task, replace(self.sampling, **sampling)
        if not self.environment:
            return EpisodeRunner(*common)
        if self.environment.is_agent:
            return AgentRunner(*common, self.endpoint)
        kind = InstanceRunner if self.environment.is_class else TurnRunner
        return kind(*common, self.parser, self.encoder)

    @property
    def rules(self) -> SchedulerRules:
        algorithm = self.algorithm
        limit = algorithm.max_dropped_batches or sys.maxsize
        max_dropped = limit if algorithm.filter_groups else None
        return training_rules(self.config.data.batch_size, self.config.rollout.partial, max_dropped)

    def stream(self, worker: RolloutWorker) -> RolloutStream:
        runner = self.runner(self.data[TRAIN], is_scored=self.algorithm.uses_rewards)
        retry = self.algorithm.retry_probability if self.algorithm.skip_constant_prompts else None
        return RolloutStream(worker, self.rules, runner, retry)

    @property
    def engine_load(self) -> EngineLoad:
        """That of the run's training and validation."""
        rollout = self.config.rollout
        validating = len(self.data.get(VALIDATION, ())) * rollout.val_n
        longest = max(
            (prompts.longest for prompts in self.data.values()), default=self.limits.prompt
        )
        return EngineLoad(max(self.rules.in_flight * rollout.n, validating), longest)

    @property
    def engine_sleeps(self) -> bool:
        rollout = self.config.rollout
        automatic = device.sleep_frees_memory() and not rollout.partial.keep_kv
        return automatic if rollout.sleep is None else rollout.sleep

    @property
    def trainer_offloads(self) -> bool:
        automatic = self.engine_sleeps and device.sleep_frees_memory()
        return automatic if self.config.actor.offload is None else self.config.actor.offload

    def weight_sync(self, actor: "TrainEngine") -> WeightSync:
        """The placement of the engine. Colocated is the only one today."""
        return ColocatedWeightSync(actor, self.engine_sleeps, self.trainer_offloads)

    def engine_arguments(
        self, sleeps: bool = False, load: EngineLoad | None = None
    ) -> dict[str, Any]:
        rollout, (requests, longest_prompt) = self.config.rollout, load or self.engine_load
        replicas = max(self.world.size // rollout.tensor_parallel, 1)
        arguments = engine_arguments(
            self.spec,
            rollout,
            self.dtype,
            self.longest_sequence(longest_prompt),
            requests,
            sleeps,
            self.trainer_offloads,
            replicas,
            self.config.actor.routing_replay,
        )
        timeouts = ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds")
        return arguments | dict.fromkeys(timeouts, math.ceil(self.config.trainer.timeout_s))

    def engine(self, from_files: bool, load: EngineLoad | None = None) -> "VllmEngine":
        """An engine that reads no weights from files gets them from a trainer, and may sleep."""
        installation.check_vllm_build()
        from megarl.rollout.engine import VllmEngine

        rollout, reward = self.config.rollout, self.config.reward
        is_leader = self.world.rank % rollout.tensor_parallel == 0
        if reward.model and reward.device == "cuda" and self.data and self.scorer and is_leader:
            self.scorer.start_all()  # vLLM sizes its KV cache by the memory that it finds free
        arguments = self.engine_arguments(self.engine_sleeps and not from_files, load)
        return VllmEngine(self.spec, arguments, rollout.calculate_log_probs, from_files)

    def rollout_worker(self, engine: "VllmEngine") -> RolloutWorker:
        mesh = replica_mesh(self.world, engine.replica_ranks)
        return RolloutWorker(mesh, engine, self.config.rollout, self.renderer.decode)


def _check_engine(spec: ModelSpec, rollout: RolloutConfig) -> None:
    try:
        spec.check_tensor_parallel("rollout.tensor_parallel", rollout.tensor_parallel)
    except UserError:
        if not rollout.tensor_parallel_optional:
            raise
        drop_tensor_parallel(rollout, "this model")
    check_engine_kwargs(rollout)
    if (sizes := device.engine_head_sizes()) and spec.head_dim not in sizes:
        raise UserError(
            f"model.path: vLLM has no attention kernel for head_dim={spec.head_dim} on this "
            f"device, only for {', '.join(map(str, sizes))}"
        )
    if rollout.cuda_graphs and not device.is_gpu():
        raise UserError("rollout.cuda_graphs=true needs a GPU. Leave the key unset.")
