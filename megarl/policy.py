"""`Policy`: one model that Megatron trains and vLLM samples from. docs/api.md shows its use."""

import contextlib
import gc
import math
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from megarl import engines
from megarl.build import Job, load_job
from megarl.config import AlgorithmConfig, Config, PartialConfig
from megarl.config.checks import check_policy, check_temperature, unused_by_policy
from megarl.config.loading import print_note, validated
from megarl.data.loading import listed_prompts
from megarl.distributed import device
from megarl.distributed.runtime import failing_together, library_call, shared_world
from megarl.engines import EngineLoad
from megarl.formulas.lr_schedule import rate_factor
from megarl.models import adapter_export, export
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.observability.timer import PhaseTimer
from megarl.planning.shape import engine_sleeps, trainer_offloads
from megarl.proof import SelfProof
from megarl.rollout.sampling import Sampling
from megarl.rollout.worker import RolloutWorker
from megarl.tasks.task import Task
from megarl.trainable import Trainable
from megarl.types import DEFAULT_TASK, Batch, Group, Metrics
from megarl.utils.errors import SharedUserError, UserError
from megarl.weight_sync import WeightSync

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine

Prompt = str | list[dict[str, Any]] | dict[str, Any] | list[int]
_MIN_PROMPT_ROOM = 1024


class Policy(Trainable):
    """A policy is a model sharded over all ranks, with its optimizer and its rollout engine.

    Every rank calls every method. `logprobs` and `forward_backward` are in `Trainable`. The weight
    sync, and on GPUs the handover of memory, happen when a call needs them.

    Example:
        with megarl.Policy(megarl.load_config("quickstart")) as policy:
            groups = policy.generate(["What is 2 + 3?"], n=8)
            sequences = [s for g in groups for e in g.episodes for s in e.sequences]
            policy.forward_backward(sequences, lambda logprobs, fields: -logprobs)
            policy.optim_step()

    Attributes:
        version: the number of optimizer steps so far, which `generate` puts on its tokens.
        schedule: gives the step and the number of steps that the learning rate follows.
    """

    _open: ClassVar["weakref.WeakSet[Policy]"] = weakref.WeakSet()
    _job: Job

    @library_call()
    def __init__(self, config: Config) -> None:
        """Load the model that `config`, from `load_config`, names. No data or reward is read."""
        config = _without_run_keys(config)
        world = shared_world(config.trainer.timeout_s)
        check_policy(config, world.size)
        with contextlib.ExitStack() as stack:
            self._start(stack.enter_context(load_job(config, world, rows="none")))
            self._cleanup = stack.pop_all()

    @classmethod
    def of_job(cls, job: Job) -> "Policy":
        """Create the policy for a loaded job, with a rollout engine sized for its tasks."""
        policy = cls.__new__(cls)
        policy._start(job)
        if job.tasks and job.needs.engine:
            policy._load = engines.load_of_tasks(job)
        return policy

    def _start(self, job: Job) -> None:
        config = job.config
        if any(other._job.config.actor.layout != config.actor.layout for other in self._open):
            raise UserError("another Policy with a different parallel layout is open. Close it.")
        actor = engines.start_trainer(job, job.actor_spec)
        actor.reads_routes = True
        self._sync = WeightSync(
            actor, engine_sleeps(config), trainer_offloads(config), judges=job.judges
        )
        samplings = [task.sampling for task in job.tasks] or [job.prompting.sampling]
        response_limit = max(sampling.response_limit for sampling in samplings)
        super().__init__(actor, self._to_trainer, config.algorithm.aggregation, response_limit)
        self.spec = job.spec
        self.tokenizer: Any = job.prompting.renderer.tokenizer
        self.rank = self.world.rank
        self.world_size = self.world.size
        self.version = 0
        self.schedule: Callable[[], tuple[int, int]] | None = None
        self.timed = PhaseTimer(self.world)
        self._job = job
        self._cleanup = contextlib.ExitStack()
        self._worker: RolloutWorker | None = None
        self._load = EngineLoad(requests=0, longest_sequence=0)
        self._next_group = 0
        self._proof = SelfProof(actor)
        self._open.add(self)

    @library_call()
    def generate(
        self,
        prompts: Iterable[Prompt],
        n: int | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
    ) -> list[Group]:
        """Sample episodes for each prompt from the latest weights.

        All ranks pass the same arguments. Each gets back the groups that were sampled on it,
        perhaps none.

        Args:
            prompts: texts, lists of messages, rows as dicts, or lists of token ids.
            n, temperature, max_tokens: in place of `rollout.n`, `rollout.temperature` and
                `rollout.max_response_length`.
        """
        prompting = self._job.prompting
        with failing_together(self.world):
            sampling = _overridden(prompting.sampling, n, temperature, max_tokens)
            limit = prompting.limits.prompt
            if max_tokens and not self._job.config.data.max_prompt_length:
                limit = sampling.total_limit - max_tokens
            listed = listed_prompts(prompts, self._job.config.data, prompting.renderer, limit)
        call = (listed and listed.fingerprint, n, temperature, max_tokens)
        if len(set(self.world.all_gather(call))) > 1:
            raise SharedUserError("generate needs the same prompts and arguments on every rank")
        if listed is None:
            return []
        task = Task(DEFAULT_TASK, listed, prompting.renderer, prompting.environment, None, sampling)
        self._make_room_for(task, limit)

        # Group ids seed the samples, so no call may use an earlier call's.
        first = math.ceil(self._next_group / len(listed)) * len(listed)
        self._next_group = first + len(listed)
        try:
            groups = self._sample(task, range(first, self._next_group))
        except BaseException:
            if self.world.size == 1:  # as after Ctrl-C in a notebook: its requests are orphans
                self._sync.close()
            raise
        self.check_engine(groups, self.version, sampling)
        return [replace(group, row=group.id - first) for group in groups]

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Update the weights with the gradients since the last call, and clear those.

        Returns "grad_norm", before clipping, and "lr", by default `actor.lr` with its schedule.
        A gradient that is not finite leaves the weights as they are.
        """
        if lr is None:
            config = self._job.config
            step = self.version + 1
            steps = config.trainer.steps or 0
            if self.schedule:
                step, steps = self.schedule()
            lr = config.actor.lr * rate_factor(config.actor, step, steps)
        self._require_open()
        self._sync.weights_changed()
        self.version += 1
        return super().optim_step(lr)

    @library_call()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a Hugging Face model with its tokenizer. LoRA adapters are merged in."""
        self._export(
            folder,
            self.engine.weights(),
            lambda draft, tensors: export.write_model(
                draft, self.spec, self._job.stop_ids, tensors, WeightReader(self.spec)
            ),
        )

    @library_call()
    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the LoRA adapters alone, for PEFT."""
        spec = self.engine.spec
        if not spec.lora_rank:
            raise UserError("save_adapter needs model.lora.rank")
        reason = adapter_export.why_no_adapter(spec)
        if reason:
            raise SharedUserError(f"save_adapter: {reason}")
        base = self._job.config.model.path
        self._export(
            folder,
            self.engine.unmerged_weights(),
            lambda draft, tensors: adapter_export.write_adapter(draft, spec, base, tensors),
        )

    @library_call()
    def close(self) -> None:
        """Free the models, the engine and the worker processes."""
        if self._engine is None:
            return
        self._open.discard(self)
        self._cleanup.close()
        self._sync.close()
        self._engine = None
        self._worker = None
        del self._sync
        gc.collect()
        device.release_cached_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None or issubclass(error, SharedUserError) or self.world.size == 1:
            self.close()
        else:  # other ranks may be in a collective, for which closing the engine would wait
            self._open.discard(self)
            self._cleanup.close()

    def add_model(self, spec: ModelSpec) -> Trainable:
        """Load a further model, such as a critic or a teacher, at the policy's layout."""
        self._to_trainer()
        engine = engines.start_trainer(self._job, replace(spec, freezes_tower=True))
        engine.route_spec = self._sync.actor.route_spec  # the policy may read its batches
        self._sync.add_model(engine)
        return Trainable(engine, self._to_trainer, self._aggregation, self.response_limit)

    def add_reference(self) -> Trainable:
        """Return the reference model, which is the frozen initial policy, for KL or DPO."""
        if not self._job.config.model.lora.rank:
            return self.add_model(self.spec)
        return _StartingPolicy(
            self.engine, self._to_trainer, self._aggregation, self.response_limit
        )

    def sync_weights(self) -> None:
        """Wake vLLM and give it the trainer's latest weights, unless it has them already."""
        self.rollout_worker()
        with self.timed("update_weights"):
            self._sync.to_engine()

    def rollout_worker(self) -> RolloutWorker:
        """Return the worker that runs rollouts on vLLM, which is started on first use."""
        self._require_open()
        if self._sync.engine is None:
            for other in self._open:  # vLLM allows one engine in a process
                other._sync.close()
            engine = self._sync.start_engine(
                lambda: engines.start_engine(self._job, self._load, from_files=False)
            )
            if self._worker:
                self._worker.replace_engine(engine)
            else:
                self._worker = engines.make_worker(self._job, engine)
        assert self._worker is not None
        return self._worker

    def check_engine(self, groups: list[Group], version: int, sampling: Sampling) -> None:
        """Compare a new batch's log-probs with the trainer's, if the self-proof is due."""
        if self._proof.is_due(self.version):
            self._proof.check(self, groups, version, self.version, sampling, self._eager_engine)

    @property
    def counters(self) -> dict[str, int]:
        """The policy version and the next group id (a seed of `generate`), for checkpoints."""
        return {"version": self.version, "next_group": self._next_group}

    @counters.setter
    def counters(self, counters: dict[str, int]) -> None:
        self.version = counters["version"]
        self._next_group = counters.get("next_group", 0)

    @property
    def has_gradients(self) -> bool:
        """Whether `forward_backward` has added gradients that `optim_step` has not yet applied."""
        return bool(self._sync.actor.optimizer.has_gradients)

    def _require_open(self) -> None:
        if self._engine is None:
            raise UserError("this Policy has been closed")

    def _make_room_for(self, task: Task, prompt_limit: int) -> None:
        """Arrange to restart vLLM with a longer context, if a task's sequences do not fit."""
        self._require_open()
        sampling = task.sampling
        if task.longest_sequence <= self._load.longest_sequence:
            return
        # An engine for the model's whole context could take gigabytes for one KV cache.
        prompt_room = min(max(2 * task.prompts.longest, _MIN_PROMPT_ROOM), prompt_limit)
        longest = sampling.longest_sequence(prompt_room)
        requests = max(len(task.prompts) * sampling.n, self._load.requests)
        self._sync.close()
        self._load = EngineLoad(requests, longest)

    def _sample(self, task: Task, positions: range) -> list[Group]:
        self.sync_weights()
        worker = self.rollout_worker()
        # A cache that is kept is labelled by the run's steps, which `version` does not count.
        keeps_kv = self._job.config.rollout.partial.keep_kv
        if keeps_kv:
            worker.clear_cache()
        rollout = worker.sample(task, positions, self.version)
        if keeps_kv:
            worker.clear_cache()
        assert rollout is not None
        return rollout.groups

    def _eager_engine(self) -> "VllmEngine":
        """Return the engine with the trainer's weights, restarted if its model is compiled."""
        rollout = self._job.config.rollout
        if device.is_gpu() and rollout.cuda_graphs is not False:
            rollout.cuda_graphs = False
            rollout.engine_kwargs = {}  # they may ask for CUDA graphs, and the run is ending
            self._sync.close()
        self.sync_weights()
        assert self._sync.engine
        return self._sync.engine

    def _to_trainer(self) -> None:
        if self._sync.is_with_engine:
            with self.timed("update_weights"):
                self._sync.to_trainer()


class _StartingPolicy(Trainable):
    """Serves as a LoRA policy's reference model, by running it without what it has learned."""

    def forward(self, batch: Batch, into: str, with_adapters: bool = False) -> None:
        super().forward(batch, into, with_adapters=False)


def _without_run_keys(config: Config) -> Config:
    """Return a validated copy of the config, without the keys that only a full run reads."""
    config = validated(config)
    for note in unused_by_policy(config):
        print_note(note)
    config.algorithm = AlgorithmConfig(aggregation=config.algorithm.aggregation)
    config.rollout.partial = PartialConfig()
    config.tasks = {}
    if not config.trainer.steps:
        if config.actor.lr_schedule != "constant":
            raise UserError("actor.lr_schedule needs trainer.steps, the number of optimizer steps")
        if config.actor.warmup_ratio:
            raise UserError("actor.warmup_ratio needs trainer.steps, the number of optimizer steps")
    return config


def _overridden(
    sampling: Sampling, n: int | None, temperature: float | None, max_tokens: int | None
) -> Sampling:
    """Apply the arguments of one `generate` call to the config's sampling settings."""
    for name, value in (("n", n), ("max_tokens", max_tokens)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise UserError(f"{name} must be a whole number above 0, not {value!r}")
    check_temperature("temperature", temperature)
    if max_tokens and max_tokens >= sampling.total_limit:
        raise UserError(
            f"max_tokens={max_tokens} leaves no room for a prompt in a sequence of "
            f"{sampling.total_limit} tokens (rollout.max_total_length). Lower it."
        )
    return replace(
        sampling,
        n=n or sampling.n,
        temperature=sampling.temperature if temperature is None else temperature,
        response_limit=max_tokens or sampling.response_limit,
    )
