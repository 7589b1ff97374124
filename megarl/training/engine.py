"""Runs one model in Megatron: forward and backward passes over a `Batch`, and optimizer steps."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func

from megarl.config import ActorConfig
from megarl.distributed import balance, device, prefixes
from megarl.distributed.mesh import Mesh, one_to_all
from megarl.formulas.tokens import RETURNED, LossFields, LossFunction, losses_and_metrics
from megarl.models import adapters
from megarl.models.spec import ModelSpec
from megarl.training import kernels
from megarl.training.fallback.implementation import TransformersImplementation
from megarl.training.implementation import Implementation
from megarl.training.model import ModelChunk
from megarl.training.native import MegatronImplementation
from megarl.training.nucleus import Truncation
from megarl.training.offload import Offload
from megarl.training.optimizer import Optimizer
from megarl.training.packing import MicroBatch, Segment, padded, tree_segments
from megarl.training.routing import route_spec
from megarl.types import Batch, SequenceInfo
from megarl.utils.errors import UserError
from megarl.utils.statistics import MetricAccumulator, Stats, stats_of

TokenWeight = Callable[[SequenceInfo], float]
# The tokens that a shared prefix must save to get a segment of its own.
_LEAST_SAVING = 2
_LEAST_SAVING_WITH_STATE = 16  # a recurrent layer pads each segment, and keeps a state for it
_IMPLEMENTATIONS: dict[str, type[Implementation]] = {
    "megatron": MegatronImplementation,
    "transformers": TransformersImplementation,
}


class TrainEngine:
    """Holds this rank's part of one Megatron model: the actor, a critic, a reference or a teacher.

    All ranks call each method together. A model that is never trained gets no optimizer.

    Args:
        temperature: divides the logits, as it did when the tokens were sampled.
        seed: for the initial values of LoRA adapters.
        cut: the sampler's top-k and top-p, by which the log-probs are truncated too.
    """

    def __init__(
        self,
        mesh: Mesh,
        spec: ModelSpec,
        config: ActorConfig,
        dtype: torch.dtype,
        temperature: float,
        seed: int = 0,
        cut: Truncation | None = None,
    ) -> None:
        self.implementation = _IMPLEMENTATIONS[spec.implementation](spec, config, dtype, seed)
        if not self.implementation.shares_prefixes:
            config = replace(config, share_prefixes=False)
        self.mesh = mesh
        self.spec = spec
        self.config = config
        self.temperature = temperature
        self.reads_routes = False  # only the policy may follow the rollout's choice of experts
        self.route_spec = route_spec(spec, config) if spec.experts else None  # for its batches
        self.skipped_in_a_row = 0

        self.megatron = self.implementation.config
        self.chunks = self.implementation.chunks
        for chunk in self.chunks:
            chunk.vocabulary = replace(chunk.vocabulary, truncation=cut)
        self._adapters = self.implementation.adapters
        self._experts = self.implementation.experts
        self._routers = self.implementation.routers
        self._offload = Offload()

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.chunks, self.config, self.mesh.dp_size)

    @property
    def has_optimizer(self) -> bool:
        return "optimizer" in vars(self)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the whole model under Hugging Face's names, with any LoRA adapters merged in."""
        return adapters.merged(self.spec, self.implementation.stream())

    def unmerged_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the whole model under Hugging Face's names, and any LoRA adapters beside it."""
        return self.implementation.stream()

    def offload(self, weights: bool) -> None:
        """Offload the trainer's gradients, optimizer state and optionally weights from the GPU."""
        if weights:
            self._offload.move("weights", (p for chunk in self.chunks for p in chunk.parameters()))
        if self.has_optimizer:
            self.optimizer.offload(self._offload)

    def reload(self) -> None:
        """Bring everything that was offloaded back to the device."""
        self._offload.restore()

    @contextmanager
    def whole_softmax(self, merged_tokens: Collection[int] = ()) -> Iterator[None]:
        """This context manager makes log-probs cover the whole vocabulary, with no top-k or top-p.

        Args:
            merged_tokens: ids that count as one token, in passes without gradient.
        """
        merged = tuple(sorted({token for token in merged_tokens if token < self.spec.vocab}))
        before = [chunk.vocabulary for chunk in self.chunks]
        for chunk in self.chunks:
            chunk.vocabulary = replace(chunk.vocabulary, truncation=None, merged_tokens=merged)
        try:
            yield
        finally:
            for chunk, vocabulary in zip(self.chunks, before, strict=True):
                chunk.vocabulary = vocabulary

    def without_router_losses(self) -> AbstractContextManager[None]:
        """Return a context manager whose passes add no balancing loss and no z-loss."""
        return self._experts.without_losses() if self._experts else nullcontext()

    def forward(self, batch: Batch, into: str, with_adapters: bool = True) -> None:
        """Store each trained token's log-prob (a critic's: its value) as a field of the batch.

        Args:
            with_adapters: if false, a model with LoRA computes as it did when the run began.
        """
        at_start = None
        if self._adapters and not with_adapters:
            at_start = self._adapters.at_start()
        with torch.no_grad(), at_start or nullcontext():
            self._run(self.chunks, batch, None, lambda _: 0.0, into, is_policy=at_start is None)

    @one_to_all
    def forward_backward(
        self,
        batch: Batch,
        loss_fn: LossFunction,
        token_weight: TokenWeight,
        into: str | None = None,
        is_last: bool = False,
    ) -> Stats:
        """Add the gradient of the weighted sum of the tokens' losses, and return statistics.

        Args:
            token_weight: gives the factor on the losses of a sequence's tokens.
            into: the name of a field of the batch that receives the log-probs, without gradient.
            is_last: promises that the optimizer's step comes next.
        """
        with torch.enable_grad(), self.optimizer.accumulating(is_last):
            return self._run(self.optimizer.wrapped, batch, loss_fn, token_weight, into)

    def optim_step(self, lr: float) -> tuple[float, Stats]:
        """Update the weights, and return the gradient norm and the experts' load on all ranks."""
        load: Stats = {}
        if self._experts and self._routers and self.optimizer.has_gradients:
            load = self._experts.take() | self._routers.take()
        norm = self.optimizer.step(lr)
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.config.max_skipped_updates:
            section = "critic" if self.spec.values else "actor"
            raise UserError(
                f"the gradient was not finite in {self.skipped_in_a_row} updates in a row "
                "(actor.max_skipped_updates). None of them changed the weights. Lower "
                f"{section}.lr, or check model and rewards."
            )
        return norm, load

    def _run(
        self,
        models: list[Any],
        batch: Batch,
        loss_fn: LossFunction | None,
        token_weight: TokenWeight,
        into: str | None,
        is_policy: bool = True,
    ) -> Stats:
        """Run Megatron's pipeline schedule over a batch. The host waits only at the end.

        Args:
            models: the model's chunks, wrapped for data parallel if there is a backward pass.
            loss_fn: None for a forward pass alone.
        """
        kernels.select(self.config.kernels)
        packed, length = self._micro_batches(batch)
        if self._experts:
            own_tokens = sum(sequence.length - 1 for sequence in batch.shard)
            self._experts.total_tokens = self._reduce_over_dp(own_tokens, dist.ReduceOp.SUM)
        last_stage = _LastStage(self.spec, self.temperature, loss_fn, into)
        with_routes = self.reads_routes and is_policy

        def forward_step(remaining: Iterator[list[Segment]], model: Any) -> Any:
            self.mesh.world.note_progress()
            chunk = getattr(model, "module", model)
            micro = MicroBatch(batch, next(remaining), device.current(), token_weight)
            hidden = model(**chunk.inputs(micro, with_routes))
            return hidden, functools.partial(last_stage.loss, chunk, micro)

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(packed) for _ in self.chunks],
            model=models,
            num_microbatches=len(packed),
            seq_length=length,  # unused where the stages tell each other their shapes
            micro_batch_size=1,
            forward_only=loss_fn is None,
        )
        if into and batch.is_last_stage:
            batch.fields[into] = last_stage.outputs_by_sequence(batch)
        return last_stage.stats()

    def _micro_batches(self, batch: Batch) -> tuple[list[list[Segment]], int]:
        """Pack this rank's sequences into micro-batches, and return the length to pad those to."""
        parts = self._split(batch.walk)
        if not self.config.share_prefixes:
            parts = [[replace(sequence, shared=0) for sequence in part] for part in parts]
        rows = {sequence: row for row, sequence in enumerate(batch.shard)}
        trees = [tree_segments(part, rows) for part in parts]

        length = 1
        if not self.megatron.variable_seq_lengths:
            length = max(1, *(sum(segment.length for segment in tree) for tree in trees))
        # Sequence and context parallel split the row into equal parts, and none may be empty.
        multiple = self.config.tensor_parallel * self.config.context_parallel
        length += -length % multiple
        return [padded(tree, multiple, length) for tree in trees], length

    def _split(self, walk: prefixes.Walk) -> list[prefixes.Walk]:
        """Split a shard into as many micro-batches as the layout needs. Some may be empty."""
        config = self.config
        budget = config.max_tokens_per_microbatch or device.default_microbatch_tokens()
        least_saving = _LEAST_SAVING_WITH_STATE if self.spec.has_state else _LEAST_SAVING
        split_into = functools.partial(
            balance.micro_batches,
            prefixes.pruned(walk, least_saving),
            budget * config.context_parallel,
            counts_shared=config.counts_shared,
            # A CPU's default is chosen for speed, and is no limit of its memory.
            stretches=not config.max_tokens_per_microbatch and not device.is_gpu(),
        )
        parts = split_into(config.pipeline_parallel)

        count = len(parts)
        if self._experts:  # ranks that exchange tokens need equally many micro-batches
            count = self._reduce_over_dp(count, dist.ReduceOp.MAX)
        if config.virtual_pipeline > 1:  # the interleaved schedule takes whole rounds
            count += -count % config.pipeline_parallel
        if count > len(parts):
            finer = split_into(count)
            if len(finer) <= count:
                parts = finer
        return parts + [[] for _ in range(count - len(parts))]

    def _reduce_over_dp(self, number: int, operation: Any) -> int:
        """Reduce a number over the data-parallel ranks on the host, so no rank waits for a GPU."""
        total = torch.tensor(number)
        if self.mesh.coordinate.is_collector:
            dist.all_reduce(total, operation, self.mesh.collectors)
        return int(self.mesh.broadcast(int(total)))


class _LastStage:
    """Turns each micro-batch's final hidden states into log-probs and a loss, during one pass."""

    def __init__(
        self, spec: ModelSpec, temperature: float, loss_fn: LossFunction | None, into: str | None
    ) -> None:
        self._spec = spec
        self._temperature = temperature
        self._loss_fn = loss_fn
        self._into = into
        self._metrics = MetricAccumulator()
        self._rows: list[int] = []  # the sequences' places in the shard, as they were computed
        self._outputs: list[torch.Tensor] = []
        self._computed_tokens = 0
        self._flops = 0

    def loss(
        self, chunk: ModelChunk, micro: MicroBatch, hidden: torch.Tensor
    ) -> tuple[torch.Tensor, int, None]:
        """Return a micro-batch's weighted loss, in the form that Megatron's schedule expects.

        Its count of tokens is 0, since the weights already hold the loss's denominator.
        """
        outputs, entropy = chunk.head(hidden, micro, self._temperature)
        if self._into:
            self._rows += micro.rows
            self._outputs.append(outputs.detach())
        if self._loss_fn is None or not micro.rows:  # filler still needs its backward pass
            return outputs.sum(), 0, None

        targets = micro.targets
        fields = LossFields(
            targets.fields,
            targets.lengths,
            targets.weights,
            entropy,
            self._metrics,
            targets.list_sizes,
            micro.rows,
        )
        if self._into:
            fields[self._into] = outputs.detach()
        losses, returned = losses_and_metrics(self._loss_fn(outputs, fields), outputs)
        loss = (losses * targets.weights).sum()

        self._metrics.add(loss=loss)
        self._metrics.add(**{RETURNED + name: values for name, values in returned.items()})
        tokens, attended_pairs = micro.layout.work
        self._computed_tokens += tokens
        self._flops += self._spec.forward_flops(tokens, attended_pairs, len(targets.positions))
        return loss, 0, None

    def outputs_by_sequence(self, batch: Batch) -> list[torch.Tensor]:
        """Return the pass's log-probs or values on the host, for each sequence of the shard."""
        if not self._rows:
            return []
        sizes = [batch.shard[row].trained for row in self._rows]
        by_row = dict(zip(self._rows, torch.cat(self._outputs).cpu().split(sizes), strict=True))
        return [by_row[row] for row in range(len(batch.shard))]

    def stats(self) -> Stats:
        work = stats_of(computed_tokens=self._computed_tokens, forward_flops=self._flops)
        return self._metrics.read() | work
