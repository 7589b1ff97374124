"""Describes a job by its sizes alone: its models, its layout and the lengths of its sequences."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from megarl.algorithms.base import Needs
from megarl.config import Config
from megarl.distributed import device
from megarl.judge.model import JudgeModel
from megarl.models.spec import ModelSpec
from megarl.rollout.memory import EngineSizes
from megarl.rollout.scheduler import training_rules


class MicroBatchShape(NamedTuple):
    """Describes a micro-batch of equally long answers to one prompt, which stands in it once."""

    prompt: int  # in tokens
    answer: int  # in tokens
    answers: int

    @property
    def tokens(self) -> int:
        """Count the tokens that pass through the model. An answer's last is only a target."""
        return self.prompt + self.answers * (self.answer - 1)

    @property
    def trained_tokens(self) -> int:
        return self.answers * self.answer

    @property
    def attended_pairs(self) -> int:
        """Count the pairs of a token and a token that it can see."""
        of_an_answer = self.answer * self.prompt + self.answer**2 // 2
        return self.prompt**2 // 2 + self.answers * of_an_answer


@dataclass(frozen=True)
class JobShape:
    """Holds all that decides a job's memory and time.

    Attributes:
        trained: the actor, and any critic.
        frozen: any reference and teachers.
        prompt_tokens: the length of the longest prompt.
        longest: the most tokens of a sequence, with its prompt.
        judges: the chat models that each engine replica serves to its rewards.
    """

    config: Config
    ranks: int
    trained: tuple[ModelSpec, ...]
    frozen: tuple[ModelSpec, ...]
    has_engine: bool
    prompt_tokens: int
    longest: int
    judges: tuple[JudgeModel, ...] = ()

    @property
    def actor(self) -> ModelSpec:
        return self.trained[0]

    @property
    def dtype(self) -> torch.dtype:
        return device.dtype(self.config.model.dtype)

    @property
    def optimizer_bytes(self) -> int:
        """Return the bytes for one parameter: Adam's two moments, and any float32 master."""
        return 8 if self.dtype == torch.float32 else 12

    @cached_property
    def engine_sizes(self) -> EngineSizes:
        return EngineSizes(self.actor, self.config.rollout, self.dtype)

    @property
    def requests(self) -> int:
        """Return how many requests a training rollout has in flight, over all replicas."""
        rollout = self.config.rollout
        return training_rules(self.config.data.batch_size, rollout.partial).in_flight * rollout.n

    @property
    def dp_size(self) -> int:
        return self.ranks // self.config.actor.ranks_per_replica

    @property
    def groups_per_update(self) -> int:
        return self.config.actor.mini_batch_size or self.config.data.batch_size

    @property
    def answers_per_group(self) -> int:
        return self.config.rollout.n if self.has_engine else 1

    @property
    def token_budget(self) -> int:
        """Return the most tokens of a micro-batch, over all its context-parallel ranks."""
        actor = self.config.actor
        budget = actor.max_tokens_per_microbatch or device.default_microbatch_tokens()
        return budget * actor.context_parallel

    def micro_batches(self, answer: int) -> tuple[int, int]:
        """Return the tokens of one of an update's micro-batches, and how many a rank computes.

        Args:
            answer: the length of each answer.
        """
        prompts = 1 if self._shares_prompts else self.answers_per_group
        group = prompts * self.prompt_tokens + self.answers_per_group * answer
        shard = self.groups_per_update * group / self.dp_size
        tokens = min(shard / self.config.actor.pipeline_parallel, self.token_budget)
        tokens = max(math.ceil(tokens), self.prompt_tokens + answer)  # no sequence is split
        return tokens, math.ceil(shard / tokens)

    def fullest_micro_batches(self) -> tuple[MicroBatchShape, int]:
        """Return the micro-batch that needs the most memory, and how many a rank computes."""
        tokens, count = self.micro_batches(self.longest - self.prompt_tokens)
        shared = self.prompt_tokens if self._shares_prompts else 1
        room = tokens - shared
        answers = math.ceil(room / (self.longest - shared))
        return MicroBatchShape(shared, room // answers, answers), count

    @property
    def _shares_prompts(self) -> bool:
        return self.actor.implementation == "megatron"

    def layers_of(self, spec: ModelSpec, pp_rank: int) -> list[int]:
        """Return the indices of a model's decoder layers that one pipeline rank holds."""
        actor = self.config.actor
        layers: list[int] = []
        first = 0
        for stage, size in enumerate(spec.stage_sizes(actor.stages)):
            if stage % actor.pipeline_parallel == pp_rank:
                layers += range(first, first + size)
            first += size
        return layers

    def kinds_of_layers(self, spec: ModelSpec, pp_rank: int) -> Counter[int]:
        """Count a pipeline rank's layers of each kind, under the index of the first of the kind."""
        first_alike = _first_alike(spec)
        return Counter(first_alike[index] for index in self.layers_of(spec, pp_rank))


@lru_cache(maxsize=8)
def _first_alike(spec: ModelSpec) -> list[int]:
    """Return for each decoder layer the index of the first that has the same weights and mixer."""
    kinds = [(layer.mappings, layer.expert, type(layer.mixer)) for layer in spec.layer_specs]
    return [kinds.index(kind) for kind in kinds]


def engine_sleeps(config: Config) -> bool:
    """Decide whether the engine gives up its memory while the trainer works."""
    if config.rollout.sleep is not None:
        return config.rollout.sleep
    return device.sleep_frees_memory() and not config.rollout.partial.keep_kv


def trainer_offloads(config: Config) -> bool:
    """Decide whether the trainer's models wait in host memory while the engine works."""
    if config.actor.offload is not None:
        return config.actor.offload
    return engine_sleeps(config) and device.sleep_frees_memory()


def models_of(
    actor: ModelSpec, base: ModelSpec, needs: Needs, teachers: list[ModelSpec]
) -> tuple[tuple[ModelSpec, ...], tuple[ModelSpec, ...]]:
    """List the models that an algorithm trains, and those that it only runs.

    Args:
        actor: `base` with the run's LoRA adapters.
    """
    trained = [actor]
    if needs.critic:
        trained.append(base.with_value_head())
    frozen = list({teacher.folder: teacher for teacher in teachers}.values())
    if needs.reference and not actor.lora_rank:  # with LoRA the policy is its own reference
        frozen.append(base)
    return tuple(trained), tuple(frozen)
