"""One model in Megatron: forward and backward passes over a `Batch`, and optimizer steps."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func

from megarl.compat import megatron_cpu
from megarl.config import ActorConfig
from megarl.distributed import balance, device, prefixes
from megarl.distributed.mesh import Mesh, one_to_all
from megarl.formulas.tokens import RETURNED, LossFields, LossFunction, losses_and_metrics
from megarl.models import adapters
from megarl.models.spec import ModelSpec
from megarl.training.experts import ExpertLoad
from megarl.training.lora import Adapters
from megarl.training.model import ModelChunk, transformer_config
from megarl.training.nucleus import Truncation
from megarl.training.offload import Offload
from megarl.training.optimizer import Optimizer
from megarl.training.packing import MicroBatch, Segment, padded, tree_segments
from megarl.training.routing import Routers
from megarl.training.weights import load_weights, stream_weights
from megarl.types import Batch, SequenceInfo
from megarl.utils.errors import UserError
from megarl.utils.statistics import MetricAccumulator, Stats, stats_of

TokenWeight = Callable[[SequenceInfo], float]
# The tokens that a shared prefix must save. A recurrent layer keeps a state for each segment, and
# pads it to whole chunks.
_LEAST_SAVING, _LEAST_SAVING_WITH_STATE = 2, 16


class TrainEngine:
    """This rank's part of the actor, the critic, the reference or the teacher.

    All ranks call each method together. A model that is never trained gets no optimizer.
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
        self.mesh, self.spec, self.config, self.temperature = mesh, spec, config, temperature
        self.megatron = transformer_config(spec, dtype, config)
        with megatron_cpu.cuda_names():
            numbers = range(config.virtual_pipeline)
            self.chunks = [ModelChunk(spec, self.megatron, config, number) for number in numbers]
        for chunk in self.chunks:
            chunk.vocabulary = replace(chunk.vocabulary, truncation=cut)
        layers = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        self._adapters = Adapters(spec, layers) if spec.lora_rank else None
        self._experts = ExpertLoad(spec, layers, config) if spec.experts else None
        self._routers = Routers(spec, layers, config.routing_replay) if spec.experts else None
        self.reads_routes = False  # the engine's choice of experts is that of the policy alone
        load_weights(self.chunks, seed)
        self._offload = Offload()
        self.skipped_in_a_row = 0

    @cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.chunks, self.config, self.mesh.dp_size)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole model under Hugging Face's names, with any LoRA adapters merged in."""
        return adapters.merged(self.spec, stream_weights(self.chunks))

    def unmerged_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return stream_weights(self.chunks)

    def offload(self, weights: bool) -> None:
        """Free the device of gradients and optimizer state, and perhaps of the weights too."""
        if weights:
            self._offload.move(p for chunk in self.chunks for p in chunk.parameters())
        if "optimizer" in vars(self):
            self.optimizer.offload(self._offload)

    def reload(self) -> None:
        self._offload.restore()

    @contextmanager
    def whole_softmax(self, merged_tokens: Collection[int] = ()) -> Iterator[None]:
        """Compute log-probs over the whole vocabulary inside this block, without top-k and top-p.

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

    def forward(self, batch: Batch, into: str, with_adapters: bool = True) -> None:
        """Store each trained token's log-prob (a critic's: value) as a field of the batch."""
        base = self._adapters.switched_off() if self._adapters and not with_adapters else None
        with torch.no_grad(), base or nullcontext():
            self._run(self.chunks, batch, None, lambda _: 0.0, into, is_policy=base is None)

    @one_to_all
    def forward_backward(
        self,
        batch: Batch,
        loss_fn: LossFunction,
        token_weight: TokenWeight,
        into: str | None = None,
        is_last: bool = False,
    ) -> Stats:
        """Add the gradient of the weighted losses. With `into` it also does `forward`'s work."""
        with torch.enable_grad(), self.optimizer.accumulating(is_last):
            return self._run(self.optimizer.wrapped, batch, loss_fn, token_weight, into)

    def optim_step(self, lr: float) -> tuple[float, Stats]:
        """The gradient norm and the experts' load, both the same on all ranks."""
        load: Stats = {}
        if self._experts and self._routers and self.optimizer.has_gradients:
            load = self._experts.take() | self._routers.take()
        norm = self.optimizer.step(lr)
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.config.max_skipped_updates:
            raise UserError(
                f"the gradient was not finite in {self.skipped_in_a_row} updates in a row "
                "(actor.max_skipped_updates). None of them changed the weights. Lower "
                f"{'critic' if self.spec.values else 'actor'}.lr, or check model and rewards."
            )
        return norm, load

    def _over_dp(self, number: int, operation: Any) -> int:
        """On the host, so that nothing waits for the device."""
        total, mesh = torch.tensor(number), self.mesh
        if mesh.coordinate.is_collector:
            dist.all_reduce(total, operation, mesh.collectors)
        return int(mesh.broadcast(int(total)))

    def _micro_batches(self, batch: Batch) -> tuple[list[list[Segment]], int]:
        """This DP rank's packed rows, and the length that they are at least padded to."""
        config, stages = self.config, self.config.pipeline_parallel
        budget = config.max_tokens_per_microbatch or device.default_microbatch_tokens()
        budget *= config.context_parallel
        least = _LEAST_SAVING_WITH_STATE if self.spec.has_state else _LEAST_SAVING
        cut = functools.partial(
            balance.micro_batches,
            prefixes.pruned(batch.walk, least),
            budget,
            counts_shared=config.counts_shared,
            # A CPU's default is chosen for speed, and is no limit of its memory.
            stretches=not config.max_tokens_per_microbatch and not device.is_gpu(),
        )
        parts = cut(stages)
        count = len(parts)
        if self._experts:  # ranks that exchange tokens need equally many micro-batches
            count = self._over_dp(count, dist.ReduceOp.MAX)
        if config.virtual_pipeline > 1:  # the interleaved schedule takes whole rounds
            count += -count % stages
        if count > len(parts):
            finer = cut(count)
            parts = finer if len(finer) <= count else parts
        parts += [[]] * (count - len(parts))
        if not config.share_prefixes:
            parts = [[replace(sequence, shared=0) for sequence in part] for part in parts]
        rows = {sequence: row for row, sequence in enumerate(batch.shard)}
        trees = [tree_segments(part, rows) for part in parts]
        sizes = [sum(segment.length for segment in tree) for tree in trees]
        if self._experts:
            unshared = sum(sequence.length - 1 for sequence in batch.shard)
            self._experts.total_tokens = self._over_dp(unshared, dist.ReduceOp.SUM)
        # Sequence and context parallel cut the row into equal parts, and none may be empty.
        multiple = config.tensor_parallel * config.context_parallel
        longest = 1 if self.megatron.variable_seq_lengths else max(1, *sizes)
        length = longest + -longest % multiple
        return [padded(tree, multiple, length) for tree in trees], length

    def _run(
        self,
        models: list[Any],
        batch: Batch,
        loss_fn: LossFunction | None,
        token_weight: TokenWeight,
        into: str | None,
        is_policy: bool = True,
    ) -> Stats:
        """Megatron's pipeline schedule over the micro-batches. The host waits only at the end."""
        packed, length = self._micro_batches(batch)
        metrics, kept, tokens, flops = MetricAccumulator(), [], 0, 0

        def forward_step(remaining: Iterator[list[Segment]], model: Any) -> Any:
            self.mesh.world.note_progress()
            chunk = getattr(model, "module", model)
            micro = MicroBatch(batch, next(remaining), device.current(), token_weight)

            def last_stage(hidden: torch.Tensor) -> tuple[torch.Tensor, int, None]:
                nonlocal tokens, flops
                outputs, entropy = chunk.head(hidden, micro, self.temperature)
                if into:
                    kept.append((micro.rows, outputs.detach()))
                if loss_fn is None or not micro.rows:  # filler still needs its backward pass
                    return outputs.sum(), 0, None
                positions, _, _, lengths, list_sizes, weights, given = micro.targets
                given = given | ({into: outputs.detach()} if into else {})
                fields = LossFields(given, lengths, weights, entropy, metrics, list_sizes)
                losses, returned = losses_and_metrics(loss_fn(outputs, fields), outputs)
                loss = (losses * weights).sum()
                metrics.add(loss=loss)
                metrics.add(**{RETURNED + name: values for name, values in returned.items()})
                tokens += micro.layout.work[0]
                flops += self.spec.forward_flops(*micro.layout.work, len(positions))
                return loss, 0, None

            return model(**chunk.inputs(micro, self.reads_routes and is_policy)), last_stage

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
            batch.fields[into] = _by_sequence(batch, kept)
        return metrics.read() | stats_of(computed_tokens=tokens, forward_flops=flops)


def _by_sequence(batch: Batch, outputs: list[tuple[list[int], torch.Tensor]]) -> list[torch.Tensor]:
    """The micro-batches' outputs on the host, one tensor for each sequence of the shard."""
    rows = [row for rows, _ in outputs for row in rows]
    flat = torch.cat([values for _, values in outputs]).cpu()
    parts = flat.split([batch.shard[row].trained for row in rows]) if rows else ()
    by_row = dict(zip(rows, parts, strict=True))
    return [by_row[row] for row in range(len(rows))]
