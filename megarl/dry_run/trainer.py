"""Builds one rank's models on the meta device, and takes them through the phases of a step."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from megarl.distributed import prefixes
from megarl.dry_run import fake_ranks, kernels, meta_device
from megarl.models import adapter_start
from megarl.models.families import FAMILIES
from megarl.models.spec import ModelSpec
from megarl.planning.shape import JobShape, MicroBatchShape
from megarl.planning.trainer_memory import TrainerMemory
from megarl.training import native, routing, weights
from megarl.training.engine import TrainEngine
from megarl.training.fallback import implementation, probes
from megarl.training.model import transformer_config
from megarl.training.nucleus import Truncation
from megarl.types import LAST_STAGE, Batch, SequenceInfo


class _NoFiles:
    """Stands in for the reader of a model's weights, whose values a dry run does not need."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def fixed(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, torch.zeros(shape)) for name, shape in self._spec.fixed_shapes().items()]

    def read(self, _name: str) -> torch.Tensor:
        return torch.empty((), device=meta_device.META)


class _Engine(TrainEngine):
    """Makes one micro-batch of each prompt's answers, so that all micro-batches have one shape."""

    def _split(self, walk: prefixes.Walk) -> list[prefixes.Walk]:
        parts: list[list[SequenceInfo]] = []
        for sequence in walk:
            if not sequence.shared:
                parts.append([])
            parts[-1].append(sequence)
        return list(parts)


class DryTrainer:
    """Holds one rank's part of a job's Megatron models, on the meta device.

    It changes torch and Megatron for good, so a process can make only one.
    """

    def __init__(self, job: JobShape, pp_rank: int, is_gpu: bool) -> None:
        self.job = job
        self._pp_rank = pp_rank
        self.live = meta_device.install(is_gpu)
        vars(weights).update(fill_shard=lambda *_: None, WeightReader=_NoFiles)
        vars(routing).update(WeightReader=_NoFiles)
        vars(adapter_start).update(load=lambda _: {})
        vars(native).update(transformer_config=_config_for_meta_device)

        actor = job.config.actor
        rank = pp_rank * job.ranks // actor.pipeline_parallel
        self._mesh = fake_ranks.join(rank, job.ranks, actor)
        self.trained = [self._start(spec) for spec in job.trained]
        self.frozen = [self._start(spec) for spec in job.frozen]

    def _start(self, spec: ModelSpec) -> TrainEngine:
        if spec.implementation == "megatron":
            FAMILIES.setdefault(spec.family.model_type, spec.family)  # a script may have added it
        else:
            _without_values(spec)
        config = self.job.config
        settings = replace(config.actor, transformer_engine=False)
        truncation = Truncation(max(config.rollout.top_k, 0), config.rollout.top_p)
        return _Engine(self._mesh, spec, settings, self.job.dtype, 1.0, cut=truncation)

    def batch(self, shape: MicroBatchShape, count: int) -> Batch:
        """Make up a batch of `count` micro-batches of one shape, as this rank would be sent it."""
        length = shape.prompt + shape.answer
        sequences = []
        for index in range(count * shape.answers):
            shared = shape.prompt if index % shape.answers else 0
            sequences.append(SequenceInfo(0, index, length, shape.answer, shared))
        batch = Batch([sequences], 0, count * shape.trained_tokens, len(sequences), walk=sequences)
        batch.inputs["tokens"] = [torch.full([length], s.index).int() for s in sequences]
        if LAST_STAGE in self._mesh.coordinate.stages:
            batch.inputs["loss_mask"] = [torch.arange(length) >= shape.prompt for _ in sequences]
        return batch

    def forward_backward(self, engine: TrainEngine, batch: Batch) -> None:
        """Run a model's forward and backward passes over a batch, with a policy gradient's loss."""
        self._announce(engine, batch)
        engine.forward_backward(batch, _loss, lambda _: 1.0, is_last=True)

    def memory(self) -> TrainerMemory:
        """Take one update and one offload of all models, and return the memory that they needed.

        An optimizer step comes before that, in which Adam makes its moments.
        """
        actor = self.job.config.actor
        shape, count = self.job.fullest_micro_batches()
        # No more micro-batches than these are ever between their two passes.
        rounds = 2 if actor.virtual_pipeline > 1 and count > actor.pipeline_parallel else 1
        batch = self.batch(shape, rounds * actor.pipeline_parallel)
        for engine in self.trained:
            engine.optimizer.has_gradients = True
            engine.optim_step(lr=0.0)

        device = self.live.device
        resident = device.now
        device.restart()
        for engine in self.frozen:
            self._announce(engine, batch)
            engine.forward(batch, into="logprobs")
        for engine in self.trained:
            self.forward_backward(engine, batch)
            engine.optim_step(lr=0.0)
        working = device.peak - resident

        always_on_host = self.live.host.now
        for engine in (*self.trained, *self.frozen):
            engine.offload(weights=True)
        chunks = self.trained[0].chunks
        actor_weights = sum(p.nbytes for chunk in chunks for p in chunk.parameters())
        return TrainerMemory(
            weights=actor_weights,
            state=resident - actor_weights,
            working=working,
            always_on_host=always_on_host,
            offloaded=self.live.host.now - always_on_host,
        )

    def _announce(self, engine: TrainEngine, batch: Batch) -> None:
        """Tell the fake pipeline which shape of hidden states its other stages would send."""
        actor = self.job.config.actor
        packed, _ = engine._micro_batches(batch)
        tokens = sum(segment.length for segment in packed[0])
        own_tokens = tokens // (actor.tensor_parallel * actor.context_parallel)
        spec = engine.spec
        layers = self.job.layers_of(spec, self._pp_rank)
        shapes = [
            [own_tokens, 1, spec.hidden + spec.family.passed_on(spec, cut, actor.tensor_parallel)]
            for cut in (min(layers), max(layers) + 1)
        ]
        fake_ranks.expect_hidden_states(*shapes)


def _without_values(spec: ModelSpec) -> None:
    """Let transformers' model be built and run on meta tensors."""
    if spec.has_state:
        raise NotImplementedError("transformers' recurrent layers may take a step for each token")
    vars(implementation).update(WeightReader=_NoFiles)
    vars(probes).update(examine=lambda *_: probes.Logits(1.0, None, spec.vocab))
    vars(F)["scaled_dot_product_attention"] = kernels.cpu_attention  # it keeps what a GPU's does


def _config_for_meta_device(*arguments: Any) -> Any:
    """Have Megatron make its parameters on the current device, also where that stands for a CPU."""
    config = transformer_config(*arguments)
    config.use_cpu_initialization = False
    return config


def _loss(logprobs: torch.Tensor, _fields: Any) -> torch.Tensor:
    return -logprobs
