"""Builds a job's parts from the config. Each part gets its own section and the objects it uses.

Parts are built on first use. `prepare` builds all that can reveal a user's mistake before a model
is loaded, the quickest first.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch

from megarl.algorithms import custom
from megarl.config import Config, RolloutConfig
from megarl.config.lengths import LengthLimits, length_limits
from megarl.config.loading import user_functions
from megarl.data.demonstrations import Demonstrations, measure_demonstrations
from megarl.data.prompts import Prompts, measure
from megarl.data.rows import TRAIN, VALIDATION, need_of, read_data
from megarl.data.store import Rows
from megarl.distributed import device, installation
from megarl.distributed.runtime import failing_together
from megarl.distributed.world import World
from megarl.envs import tools
from megarl.envs.environment import Environment
from megarl.models import fit
from megarl.models.files import WeightReader, find_model
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from megarl.renderers.observations import ObservationEncoder
from megarl.rewards.scorer import Scorer
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.engine_kwargs import check_engine_kwargs
from megarl.rollout.episodes import EpisodeRunner, Task
from megarl.rollout.sampling import Sampling
from megarl.rollout.scheduler import SchedulerRules
from megarl.rollout.stream import RolloutStream, training_rules
from megarl.rollout.worker import RolloutWorker, replica_mesh
from megarl.utils.errors import UserError
from megarl.utils.user_code import load_function
from megarl.weight_sync import WeightSync
from megarl.weight_sync.colocated import ColocatedWeightSync

if TYPE_CHECKING:  # importing vLLM or Megatron takes seconds, and some commands need neither
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine


class EngineLoad(NamedTuple):
    """What an engine is sized for."""

    requests: int  # in flight at once, over all replicas
    longest_prompt: int


@dataclass
class Builder:
    """All ranks call its methods together."""

    config: Config
    world: World
    records: dict[str, Iterable[Any]] = field(default_factory=dict)  # in place of files, by key
    pickled: dict[str, bytes] = field(default_factory=dict)  # in place of FILE.py:NAME, by key
    needs_weights: bool = True
    data: dict[str, Prompts] = field(default_factory=dict, init=False)  # by key, after `prepare`

    def __post_init__(self) -> None:
        self.algorithm = self.config.resolved_algorithm
        self.dtype: torch.dtype = device.dtype(self.config.model.dtype)
        self._workers: list[Scorer | Environment] = []

    def prepare(self) -> list[str]:
        """Check users' code, the data and the models, and tokenize the prompts. Returns remarks."""
        with failing_together(self.world):
            for workers in (self.scorer, self.environment):
                if workers and self.world.rank == 0:
                    workers.check()
            _ = self.functions, self.rows
            self.check_model()
            lengths = {key: self.measure(rows) for key, rows in self.rows.items()}
        lengths = {key: np.concatenate(self.world.all_gather(own)) for key, own in lengths.items()}
        with failing_together(self.world):
            self.data = {key: self.prompts(key, each) for key, each in lengths.items()}
            _ = self.teacher_spec
        return [
            f"{key}: dropped {p.too_long} of {len(lengths[key])} prompts "
            f"over {self.row_limit} tokens"
            for key, p in self.data.items()
            if p.too_long
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the worker processes."""
        for workers in self._workers:
            workers.close()

    # The model.

    @cached_property
    def spec(self) -> ModelSpec:
        return find_model(self.config.model.path, self.needs_weights)

    @property
    def actor_spec(self) -> ModelSpec:
        return self.spec.with_adapters(self.config.model.lora.rank, self.config.model.lora.alpha)

    @cached_property
    def teacher_spec(self) -> ModelSpec | None:
        if not (path := self.algorithm.teacher):
            return None
        try:
            teacher = find_model(path, with_weights=False)
            tokenizers = Renderer(teacher).tokenizer, self.renderer.tokenizer
            longest = self.sampling.longest_sequence(self.engine_load.longest_prompt)
            fit.check_teacher(teacher, self.spec, tokenizers, longest)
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
        if (self.algorithm.overlong_buffer or 0) > (limit := self.limits.response):
            raise UserError(f"algorithm.overlong_buffer is more than the response limit, {limit}")

    @cached_property
    def renderer(self) -> Renderer:
        renderer = Renderer(self.spec)
        if references := self.config.rollout.tools:
            schemas = list(map(tools.schema, tools.load(references).values()))
            renderer.present_tools(schemas, tools.describe(schemas))
        return renderer

    def train_engine(self, spec: ModelSpec) -> "TrainEngine":
        """One Megatron model, at the actor's layout."""
        from megarl.training.engine import TrainEngine
        from megarl.training.parallel import start_megatron

        actor, seed = self.config.actor, self.config.trainer.seed
        temperature = (self.algorithm.generates and self.config.rollout.temperature) or 1.0
        mesh = start_megatron(self.world, actor, seed)
        return TrainEngine(mesh, spec, actor, self.dtype, temperature, seed)

    # The data.

    @cached_property
    def limits(self) -> LengthLimits:
        rollout, prompt_limit = self.config.rollout, self.config.data.max_prompt_length
        if not self.algorithm.generates:
            rollout, prompt_limit = RolloutConfig(max_total_length=rollout.max_total_length), None
        return length_limits(rollout, prompt_limit, self.spec.context)

    @property
    def row_limit(self) -> int:
        return self.limits.prompt if self.algorithm.generates else self.limits.total

    @cached_property
    def rows(self) -> dict[str, Rows]:
        need = need_of(self.algorithm, self.config.reward)
        return read_data(self.config.data, need, self.records)

    def measure(self, rows: Rows) -> np.ndarray:
        """The lengths in tokens of this rank's share of the rows."""
        function = measure if self.algorithm.generates else measure_demonstrations
        return function(rows, self.renderer, self.world.rank, self.world.size)

    def prompts(self, key: str, lengths: np.ndarray, may_shuffle: bool = True) -> Prompts:
        data, kind = self.config.data, Prompts if self.algorithm.generates else Demonstrations
        seed = self.config.trainer.seed if data.shuffle and may_shuffle and key == TRAIN else None
        may_drop = data.overlong_prompts == "drop"
        return kind(key, self.rows[key], self.renderer, self.row_limit, seed, lengths, may_drop)

    @property
    def steps(self) -> int:
        trainer, batch_size = self.config.trainer, self.config.data.batch_size
        return trainer.steps or math.ceil(trainer.epochs * len(self.data[TRAIN]) / batch_size)

    # Users' code.

    @cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The user's advantage and loss, by key. They run in the rank's own process."""
        named = [pair for pair in user_functions(self.config) if pair[0] in custom.ARGUMENTS]
        return {key: load_function(key, name, custom.ARGUMENTS[key]) for key, name in named}

    @cached_property
    def scorer(self) -> Scorer | None:
        """Distillation scores its validation set, if that has labels or a reward of the user's."""
        config, algorithm = self.config, self.algorithm
        if not algorithm.uses_rewards:
            if not (algorithm.generates and config.data.val_files):
                return None
            if config.reward.is_math and all(r.ground_truth is None for r in self.rows[VALIDATION]):
                return None
        self._workers.append(scorer := Scorer(config.reward, self.pickled.get("reward.function")))
        return scorer

    @cached_property
    def environment(self) -> Environment | None:
        if not (self.config.rollout.has_environment and self.algorithm.generates):
            return None
        environment = Environment(self.config.rollout, self.pickled.get("rollout.environment"))
        self._workers.append(environment)
        return environment

    # The rollout.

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
        )

    @cached_property
    def task(self) -> Task:
        """Without a reward. `runner` adds it."""
        observations = ObservationEncoder(self.renderer) if self.environment else None
        return Task(self.renderer, None, self.environment, observations)

    def runner(self, prompts: Prompts, is_scored: bool, **sampling: Any) -> EpisodeRunner:
        task = replace(self.task, scorer=self.scorer) if is_scored else self.task
        return EpisodeRunner(prompts, task, replace(self.sampling, **sampling))

    @property
    def rules(self) -> SchedulerRules:
        algorithm = self.algorithm
        max_dropped = algorithm.max_dropped_batches if algorithm.filter_groups else None
        return training_rules(self.config.data.batch_size, self.config.rollout.partial, max_dropped)

    def stream(self, worker: RolloutWorker) -> RolloutStream:
        runner = self.runner(self.data[TRAIN], is_scored=self.algorithm.uses_rewards)
        return RolloutStream(worker, self.rules, runner)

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
            self.sampling.longest_sequence(longest_prompt),
            requests,
            sleeps,
            self.trainer_offloads,
            replicas,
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
        return RolloutWorker(mesh, engine, self.config.rollout)


def _check_engine(spec: ModelSpec, rollout: RolloutConfig) -> None:
    spec.check_tensor_parallel("rollout.tensor_parallel", rollout.tensor_parallel)
    check_engine_kwargs(rollout)
    if (sizes := device.engine_head_sizes()) and spec.head_dim not in sizes:
        raise UserError(
            f"model.path: vLLM has no attention kernel for head_dim={spec.head_dim} on this "
            f"device, only for {', '.join(map(str, sizes))}"
        )
    if rollout.cuda_graphs and not device.is_gpu():
        raise UserError("rollout.cuda_graphs=true needs a GPU. Leave the key unset.")
