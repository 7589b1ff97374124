"""`Policy`: one model that Megatron trains and vLLM samples from. docs/api.md shows its use."""

import gc
import math
import os
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from megarl.builder import Builder, EngineLoad
from megarl.config import AlgorithmConfig, Config, PartialConfig
from megarl.config.checks import check_policy, check_temperature, unused_by_policy
from megarl.config.loading import print_note, validated
from megarl.data.prompts import Prompts
from megarl.data.rows import rows_of_prompts
from megarl.distributed import device
from megarl.distributed.runtime import failing_together, library_call, shared_world
from megarl.formulas.lr_schedule import rate_factor
from megarl.models import adapters, files
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.observability.timer import PhaseTimer
from megarl.rollout.worker import RolloutWorker
from megarl.trainable import Trainable
from megarl.types import Group, Metrics
from megarl.utils.errors import SharedUserError, UserError

Prompt = str | list[dict[str, Any]]
_open_policies: "weakref.WeakSet[Policy]" = weakref.WeakSet()
_generating: "list[Policy]" = []  # the one that has an engine; vLLM allows one in a process
_MIN_PROMPT_ROOM = 1024


class Policy(Trainable):
    """A model on all ranks, with its optimizer and its rollout engine.

    Every rank calls every method. `logprobs` and `forward_backward` are in `Trainable`. The weight
    sync, and on GPUs the handover of memory, happen when a call needs them.
    """

    @library_call()
    def __init__(self, config: Config | Builder) -> None:
        """`config` comes from `load_config`. Only the built-in trainer passes its `Builder`."""
        builder = self._builder = config if isinstance(config, Builder) else _builder_for(config)
        self._actor_config, self._steps = builder.config.actor, builder.config.trainer.steps
        if any(other._actor_config.layout != self._actor_config.layout for other in _open_policies):
            raise UserError("another Policy with a different parallel layout is open. Close it.")
        actor = builder.train_engine(builder.actor_spec)
        actor.reads_routes = True
        self._sync = builder.weight_sync(actor)
        super().__init__(
            actor, self._to_trainer, builder.algorithm.aggregation, builder.limits.response
        )
        self.timed = PhaseTimer(self.world)
        self.tokenizer: Any = builder.renderer.tokenizer
        self.rank, self.world_size = self.world.rank, self.world.size
        self.version = 0  # the calls of `optim_step` so far; `generate` puts it on its tokens
        self._worker: RolloutWorker | None = None
        self._load: EngineLoad | None = None
        self._next_group = 0
        self._is_in_a_run = isinstance(config, Builder) and bool(config.data)
        _open_policies.add(self)

    @library_call()
    def generate(
        self, prompts: Iterable[Prompt], n: int | None = None, temperature: float | None = None
    ) -> list[Group]:
        """Sample `n` episodes for each prompt from the latest weights.

        All ranks pass the same prompts, as texts or lists of messages. Each gets back the groups
        that were collected on it, perhaps none. `n` and `temperature` default to the config's.
        """
        builder = self._builder
        with failing_together(self.world):
            options = _sampling_options(n, temperature)
            rows = rows_of_prompts(prompts, builder.config.data)
            limit = builder.limits.prompt
            listed = (
                Prompts("the prompts", rows, builder.renderer, limit, None, may_drop=False)
                if rows
                else None
            )
        if len(set(self.world.all_gather((listed and listed.fingerprint, n, temperature)))) > 1:
            raise SharedUserError("generate needs the same prompts and arguments on every rank")
        if listed is None:
            return []
        # Group ids seed the samples, so no call may use an earlier call's.
        first = math.ceil(self._next_group / len(listed)) * len(listed)
        self._next_group = first + len(listed)
        runner = builder.runner(listed, is_scored=False, **options)
        if self._load is None or listed.longest > self._load.longest_prompt:
            # An engine for the model's whole context could take gigabytes for one KV cache.
            room = min(max(2 * listed.longest, _MIN_PROMPT_ROOM), limit)
            self._stop_engine()
            self._load = EngineLoad(len(listed) * runner.sampling.n, room)
        try:
            positions = range(first, self._next_group)
            rollout = self.rollout_worker().sample(runner, positions, self.version)
        except BaseException:
            if self.world.size == 1:  # as after Ctrl-C in a notebook: its requests are orphans
                self._stop_engine()
            raise
        assert rollout is not None
        return [replace(group, row=group.id - first) for group in rollout.groups]

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Update the weights with the gradients since the last call, and clear those.

        Returns "grad_norm", before clipping, and "lr", by default `actor.lr` with its schedule.
        A gradient that is not finite leaves the weights as they are.
        """
        if lr is None:
            factor = rate_factor(self._actor_config, self.version + 1, self._steps or 0)
            lr = self._actor_config.lr * factor
        _ = self.engine  # refuses a closed policy
        self._sync.weights_changed()
        self.version += 1
        return super().optim_step(lr)

    @library_call()
    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a Hugging Face model with its tokenizer. LoRA adapters are merged in."""
        spec, tokenizer = self._builder.spec, self.tokenizer
        self._export(
            folder,
            self.engine.weights(),
            lambda draft, tensors: files.write_model(
                draft, spec, tokenizer, tensors, WeightReader(spec)
            ),
        )

    @library_call()
    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Write the LoRA adapters alone, for PEFT."""
        spec, base = self.engine.spec, self._builder.config.model.path
        if not spec.lora_rank:
            raise UserError("save_adapter needs model.lora.rank")
        self._export(
            folder,
            self.engine.unmerged_weights(),
            lambda draft, tensors: adapters.write_adapter(draft, spec, base, tensors),
        )

    @library_call()
    def close(self) -> None:
        """Free the models, the engine and the worker processes."""
        if self._engine is None:
            return
        _open_policies.discard(self)
        self._builder.close()
        self._stop_engine()
        self._engine = None
        del self._sync
        gc.collect()
        device.release_cached_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None or issubclass(error, SharedUserError) or self.world.size == 1:
            self.close()
        else:  # other ranks may be in a collective, for which closing the engine would wait
            _open_policies.discard(self)
            self._is_in_a_run = False
            self._builder.close()

    # The built-in algorithms also use the two methods below.

    def add_model(self, spec: ModelSpec) -> Trainable:
        """A reference, a critic or a teacher, which shares the policy's layout and its memory."""
        self._to_trainer()
        engine = self._builder.train_engine(replace(spec, freezes_tower=True))
        self._sync.add_model(engine)
        return Trainable(engine, self._to_trainer, self._aggregation, self._limit)

    def rollout_worker(self, synced: bool = True) -> RolloutWorker:
        """The engine, started on first use. If `synced`, it is awake and has the latest weights."""
        if self._worker is None:
            _ = self.engine  # refuses a closed policy
            for other in list(_generating):
                if other._is_in_a_run:
                    raise SharedUserError("no Policy can generate while megarl.train is running")
                other._stop_engine()
            engine = self._sync.start_engine(lambda: self._builder.engine(False, self._load))
            _generating.append(self)
            self._worker = self._builder.rollout_worker(engine)
        if synced:
            with self.timed("update_weights"):
                self._sync.to_engine()
        return self._worker

    def _stop_engine(self) -> None:
        """The next `generate` starts another."""
        if self in _generating:
            _generating.remove(self)
            self._sync.close()
            self._worker = None

    def _to_trainer(self) -> None:
        if self._sync.is_with_engine:
            with self.timed("update_weights"):
                self._sync.to_trainer()


def _builder_for(config: Config) -> Builder:
    """For a loop of the user's own, in which no data, reward or algorithm of the config is used."""
    config = validated(config)
    world = shared_world(config.trainer.timeout_s)
    for note in unused_by_policy(config):
        print_note(note)
    config.algorithm = AlgorithmConfig(aggregation=config.algorithm.aggregation)
    config.rollout.partial = PartialConfig()
    check_policy(config, world.size)
    needs_steps = {
        "lr_schedule": config.actor.lr_schedule != "constant",
        "warmup_ratio": config.actor.warmup_ratio,
    }
    if not config.trainer.steps and (key := next(filter(needs_steps.get, needs_steps), None)):
        raise UserError(f"actor.{key} needs trainer.steps, the number of optimizer steps")
    builder = Builder(config, world, has_own_loop=True)
    with failing_together(world):
        builder.check_model()
        for remark in builder.check_rendering():
            print_note(remark.removeprefix("note: "))
    return builder


def _sampling_options(n: int | None, temperature: float | None) -> dict[str, Any]:
    if n is not None and (not isinstance(n, int) or n < 1):
        raise UserError(f"n must be a whole number above 0, not {n!r}")
    check_temperature("temperature", temperature)
    return {k: v for k, v in {"n": n, "temperature": temperature}.items() if v is not None}
