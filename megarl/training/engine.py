"""A model on the trainer's mesh: forward passes over a batch, and optimizer steps."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from megarl.algorithms.tokens import Trained
from megarl.compat import megatron_cpu
from megarl.config import ActorConfig
from megarl.distributed import balance, device
from megarl.distributed.mesh import Mesh, MeshCoordinate, split_by_dp
from megarl.distributed.world import World
from megarl.models import adapters
from megarl.models.spec import ModelSpec
from megarl.training.experts import ExpertLoad
from megarl.training.lora import Adapters
from megarl.training.model import ModelChunk, interleaving, transformer_config
from megarl.training.offload import Offload
from megarl.training.packing import MicroBatch
from megarl.training.weights import load_weights, stream_weights
from megarl.types import Batch
from megarl.utils.errors import UserError
from megarl.utils.statistics import Tally, merge, tally

MOMENTS = ("exp_avg", "exp_avg_sq")
Loss = Callable[[Trained, Batch], tuple[torch.Tensor, Tally]]


def start_megatron(world: World, config: ActorConfig, seed: int) -> Mesh:
    parallel_state.initialize_model_parallel(
        config.tensor_parallel,
        config.pipeline_parallel,
        interleaving(config),
        context_parallel_size=config.context_parallel,
        expert_model_parallel_size=config.expert_parallel,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=world.timeout.total_seconds() / 60,
    )
    megatron_cpu.adapt(seed)
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    coordinate = MeshCoordinate(
        parallel_state.get_data_parallel_rank(),
        is_collector=last and parallel_state.get_tensor_and_context_parallel_rank() == 0,
        roles=("first_stage",) * first + ("last_stage",) * last,
    )
    return Mesh(world, coordinate)


def _over_dp(number: int, operation: Any) -> int:
    total = torch.tensor(number, device=device.current())
    dist.all_reduce(total, operation, parallel_state.get_data_parallel_group())
    return int(total)


class TrainEngine:
    """The actor, the critic, or without `make_trainable` the reference."""

    def __init__(
        self,
        mesh: Mesh,
        spec: ModelSpec,
        config: ActorConfig,
        dtype: torch.dtype,
        temperature: float,
        seed: int = 0,
    ) -> None:
        self.mesh, self.spec, self.config, self.temperature = mesh, spec, config, temperature
        self.megatron = transformer_config(spec, dtype, config)
        with megatron_cpu.cuda_names():
            numbers = range(config.virtual_pipeline)
            self.chunks = [ModelChunk(spec, self.megatron, config, number) for number in numbers]
        layers = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        self._adapters = Adapters(spec, layers) if spec.lora_rank else None
        self._experts = ExpertLoad(spec, layers, config.moe_balance_coef) if spec.experts else None
        load_weights(self.chunks, seed)
        self.wrapped: list[Any] = self.chunks
        self._offload = Offload()

    def make_trainable(self, loss: Loss) -> None:
        """The optimizer copies its float32 masters here, so the weights are loaded before."""
        self.loss = loss
        self.adam_steps = self.skipped_in_a_row = 0
        dtype = self.megatron.params_dtype
        # Without a token count Megatron leaves the gradients as the loss scaled them.
        self.megatron.finalize_model_grads_func = lambda chunks, _count, **options: (
            finalize_model_grads(chunks, None, **options)
        )
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=self.mesh.dp_size > 1,
            bucket_size=device.weights_per_bucket(),
        )
        optimizer = OptimizerConfig(
            lr=self.config.lr,
            weight_decay=self.config.weight_decay,
            clip_grad=0.0,  # `_apply_gradients` clips, once it has seen that the norm is finite
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        with megatron_cpu.cuda_names():
            self.wrapped = [DistributedDataParallel(self.megatron, ddp, c) for c in self.chunks]
            self.optimizer = get_megatron_optimizer(optimizer, self.wrapped)
        if ddp.overlap_grad_reduce:  # only the last micro-batch's backward pass starts it
            pauses = [chunk.no_sync for chunk in self.wrapped]
            self.megatron.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        for group in self.optimizer.param_groups:
            # Megatron's scheduler, which is not in use, would spare norms and biases this way.
            group["weight_decay"] = self.config.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's AdamW; Apex's and Transformer Engine's always are
                group["fused"] = True

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Of the policy as one plain model."""
        return adapters.merged(self.spec, stream_weights(self.chunks))

    def unmerged_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return stream_weights(self.chunks)

    def offload(self, weights: bool) -> None:
        """Free the device of gradients and optimizer state, and perhaps of the weights too."""
        if weights:
            self._offload.move(p for chunk in self.chunks for p in chunk.parameters())
        if self.wrapped is self.chunks:
            return
        buffers = [b for c in self.wrapped for b in (*c.buffers, *c.expert_parallel_buffers)]
        self._offload.move((buffer.grad_data for buffer in buffers), keep_values=False)
        for optimizer in self.optimizer.chained_optimizers:
            if self.megatron.bf16:  # in float32 the masters are the weights themselves
                self._offload.move(optimizer.get_parameters())
            for state in optimizer.optimizer.state.values():
                self._offload.move(state[moment] for moment in MOMENTS if moment in state)

    def reload(self) -> None:
        self._offload.restore()

    @split_by_dp(first_stage=["tokens"], last_stage=["tokens", "versions"])
    def infer(self, batch: Batch, into: str, as_base: bool = False) -> None:
        """Add a field of outputs. It stays on the last stage, where the loss will read it."""
        plain = self._adapters.switched_off() if as_base and self._adapters else nullcontext()
        with torch.no_grad(), plain:
            self._run(batch, None, keep_as=into)

    @split_by_dp(first_stage=["tokens"], last_stage=["tokens", "versions", "logprobs"])
    def update(self, batch: Batch, lr: float, keep_as: str | None = None) -> Tally:
        """One optimizer step. On its way it can add a field, as `infer` would have before it."""
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        stats = self._run(batch, self.loss, keep_as)
        grad_norm, load = self._apply_gradients(lr), self._experts.take() if self._experts else {}
        if self.mesh.coordinate.dp_rank == 0:  # these are the same on all
            stats |= load
            stats |= tally(grad_norm=grad_norm) if math.isfinite(grad_norm) else tally(skipped=1)
        return stats

    def _apply_gradients(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with megatron_cpu.cuda_names(), torch.no_grad():
            self.optimizer.prepare_grads()
            norm = float(self.optimizer.get_grad_norm())
            # The norm is reduced over all ranks, so all of them skip together.
            if math.isfinite(norm):
                if 0 < self.config.grad_clip < norm:
                    chained = self.optimizer.chained_optimizers
                    for parameter in (p for part in chained for p in part.get_parameters()):
                        parameter.grad.mul_(self.config.grad_clip / (norm + 1e-6))
                self.optimizer.step_with_ready_grads()
                self.adam_steps += 1
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.config.max_skipped_updates:
            raise UserError(
                f"the gradient was not finite in {self.skipped_in_a_row} updates in a row "
                "(actor.max_skipped_updates). None of them changed the weights. Lower "
                f"{'critic' if self.spec.values else 'actor'}.lr, or check model and rewards."
            )
        return norm

    def _cut(self, batch: Batch) -> list[list[balance.Bundle]]:
        config, stages = self.config, self.config.pipeline_parallel
        budget = config.max_tokens_per_microbatch or device.default_microbatch_tokens()
        budget *= config.context_parallel
        parts = balance.micro_batches(batch.rows, budget, stages)
        count = len(parts)
        if self._experts:  # ranks that exchange tokens need as many micro-batches
            count = _over_dp(count, dist.ReduceOp.MAX)
        if config.virtual_pipeline > 1:  # the interleaved schedule takes whole rounds
            count += -count % stages
        if count > len(parts):
            finer = balance.micro_batches(batch.rows, budget, count)
            parts = finer if len(finer) <= count else parts
        if self._experts:
            tokens = sum(balance.cost(bundle) for part in parts for bundle in part)
            self._experts.total_tokens = _over_dp(tokens, dist.ReduceOp.SUM)
        return parts + [[]] * (count - len(parts))

    def _run(
        self,
        batch: Batch,
        loss: Loss | None,
        keep_as: str | None,
    ) -> Tally:
        config, parts = self.config, self._cut(batch)
        multiple = config.tensor_parallel * config.context_parallel
        longest = max(1, *(sum(map(balance.cost, part)) for part in parts))
        length = multiple if self.megatron.variable_seq_lengths else longest + -longest % multiple
        numbers = {row.key: number for number, row in enumerate(batch.rows)}
        if keep_as and self.chunks[-1].post_process:
            batch.fields[keep_as] = [torch.zeros(row.length) for row in batch.rows]

        def forward_step(parts_left: Iterator[list[balance.Bundle]], model: Any) -> Any:
            self.mesh.world.note_progress()
            chunk = getattr(model, "module", model)
            micro = MicroBatch(batch, next(parts_left), numbers, multiple, device.current(), length)

            def last_stage(hidden: torch.Tensor) -> tuple[torch.Tensor, int, Tally]:
                outputs, entropy = chunk.head(hidden, micro, self.temperature)
                if keep_as:
                    micro.scatter(outputs.detach(), batch.fields[keep_as])
                if loss is None:
                    return outputs.sum(), 0, {}
                fields = {name: micro.gather(name) for name in batch.fields}
                part, stats = loss(Trained(outputs, entropy, fields, micro.rows), batch)
                tokens, pairs = micro.layout.work
                flops = self.spec.forward_flops(tokens, pairs, len(outputs))
                return part, 0, stats | tally(computed_tokens=tokens, forward_flops=flops)

            return model(**chunk.inputs(micro)), last_stage

        return merge(
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(parts) for _ in self.chunks],
                model=self.wrapped,
                num_microbatches=len(parts),
                seq_length=length,  # unused where the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=loss is None,
            )
        )
