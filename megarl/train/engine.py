"""A model on the trainer's mesh: forward passes over a batch, and optimizer steps."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from megarl.algo.tally import Tally, merge, tally
from megarl.algo.tokens import Trained
from megarl.config import ActorConfig
from megarl.dist import balance, device
from megarl.dist.mesh import Mesh, Seat, split_by_dp
from megarl.dist.world import World
from megarl.errors import UserError
from megarl.models.spec import ModelSpec
from megarl.records import Batch
from megarl.train import cpu
from megarl.train.model import Policy
from megarl.train.offload import Offload
from megarl.train.packing import MicroBatch
from megarl.train.weights import load_weights, stream_weights

MOMENTS = ("exp_avg", "exp_avg_sq")
Loss = Callable[[Trained, Batch], tuple[torch.Tensor, Tally]]


def start_megatron(world: World, config: ActorConfig, seed: int) -> Mesh:
    parallel_state.initialize_model_parallel(
        config.tensor_parallel,
        config.pipeline_parallel,
        distributed_timeout_minutes=world.timeout.total_seconds() / 60,
    )
    cpu.adapt(seed)
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    seat = Seat(
        parallel_state.get_data_parallel_rank(),
        is_collector=last and parallel_state.get_tensor_model_parallel_rank() == 0,
        roles=("first_stage",) * first + ("last_stage",) * last,
    )
    return Mesh(world, seat)


class TrainEngine:
    """The actor, the critic, or without `make_trainable` the reference."""

    def __init__(
        self,
        mesh: Mesh,
        spec: ModelSpec,
        config: ActorConfig,
        dtype: torch.dtype,
        temperature: float,
    ) -> None:
        self.mesh, self.config, self.temperature = mesh, config, temperature
        with cpu.cuda_names():
            self.model = Policy(spec, dtype, config)
        load_weights(self.model)
        self._wrapped: Any = self.model
        self._offload = Offload()

    def make_trainable(self, loss: Loss) -> None:
        """The optimizer copies its float32 masters here, so the weights are loaded before."""
        self.loss = loss
        self.adam_steps = self.skipped_in_a_row = 0
        dtype = self.model.config.params_dtype
        # Without a token count Megatron leaves the gradients as the loss scaled them.
        self.model.config.finalize_model_grads_func = lambda chunks, _count, **options: (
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
        with cpu.cuda_names():
            self._wrapped = DistributedDataParallel(self.model.config, ddp, self.model)
            self.optimizer = get_megatron_optimizer(optimizer, [self._wrapped])
        if ddp.overlap_grad_reduce:  # only the last micro-batch's backward pass starts it
            self.model.config.no_sync_func = self._wrapped.no_sync
        for group in self.optimizer.param_groups:
            # Megatron's scheduler, which is not in use, would spare norms and biases this way.
            group["weight_decay"] = self.config.weight_decay * group["wd_mult"]
            if "fused" in group:  # torch's AdamW; Apex's and Transformer Engine's always are
                group["fused"] = True

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return stream_weights(self.model)

    def offload(self, weights: bool) -> None:
        """Free the device of gradients and optimizer state, and perhaps of the weights too."""
        if weights:
            self._offload.move(self.model.parameters())
        if self._wrapped is self.model:
            return
        self._offload.move((b.grad_data for b in self._wrapped.buffers), keep_values=False)
        for optimizer in self.optimizer.chained_optimizers:
            if self.model.config.bf16:  # in float32 the masters are the weights themselves
                self._offload.move(optimizer.get_parameters())
            for state in optimizer.optimizer.state.values():
                self._offload.move(state[moment] for moment in MOMENTS if moment in state)

    def reload(self) -> None:
        self._offload.restore()

    @split_by_dp(first_stage=["tokens"], last_stage=["tokens", "versions"])
    def infer(self, batch: Batch, into: str) -> None:
        """Add a field of outputs. It stays on the last stage, where the loss will read it."""
        with torch.no_grad():
            self._run(batch, None, keep_as=into)

    @split_by_dp(first_stage=["tokens"], last_stage=["tokens", "versions", "logprobs"])
    def update(self, batch: Batch, lr: float, keep_as: str | None = None) -> Tally:
        """One optimizer step. On its way it can add a field, as `infer` would have before it."""
        self._wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        stats = self._run(batch, self.loss, keep_as)
        grad_norm = self._apply_gradients(lr)
        if self.mesh.seat.dp_rank == 0:  # it is the same on all
            stats |= tally(grad_norm=grad_norm) if math.isfinite(grad_norm) else tally(skipped=1)
        return stats

    def _apply_gradients(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with cpu.cuda_names(), torch.no_grad():
            self.optimizer.prepare_grads()
            norm = float(self.optimizer.get_grad_norm())
            # The norm is reduced over all ranks, so all of them skip together.
            if math.isfinite(norm):
                if 0 < self.config.grad_clip < norm:
                    for parameter in self.optimizer.get_parameters():
                        parameter.grad.mul_(self.config.grad_clip / (norm + 1e-6))
                self.optimizer.step_with_ready_grads()
                self.adam_steps += 1
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.config.max_skipped_updates:
            raise UserError(
                f"the gradient was not finite in {self.skipped_in_a_row} updates in a row "
                "(actor.max_skipped_updates). None of them changed the weights. Lower "
                f"{'critic' if self.model.spec.values else 'actor'}.lr, or check model and rewards."
            )
        return norm

    def _run(
        self,
        batch: Batch,
        loss: Loss | None,
        keep_as: str | None,
    ) -> Tally:
        budget = self.config.max_tokens_per_microbatch or device.default_microbatch_tokens()
        parts = balance.micro_batches(batch.rows, budget, self.config.pipeline_parallel)
        numbers = {row.key: number for number, row in enumerate(batch.rows)}
        if keep_as and self.model.post_process:
            batch.fields[keep_as] = [torch.zeros(row.length) for row in batch.rows]

        def forward_step(parts_left: Iterator[list[balance.Bundle]], model: Any) -> Any:
            self.mesh.world.note_progress()
            micro = MicroBatch(
                batch, next(parts_left), numbers, self.config.tensor_parallel, device.current()
            )

            def last_stage(hidden: torch.Tensor) -> tuple[torch.Tensor, int, Tally]:
                outputs, entropy = self.model.head(hidden, micro, self.temperature)
                if keep_as:
                    micro.scatter(outputs.detach(), batch.fields[keep_as])
                if loss is None:
                    return outputs.sum(), 0, {}
                fields = {name: micro.gather(name) for name in batch.fields}
                part, stats = loss(Trained(outputs, entropy, fields, micro.rows), batch)
                tokens, pairs = micro.layout.work
                flops = self.model.spec.forward_flops(tokens, pairs, len(outputs))
                return part, 0, stats | tally(computed_tokens=tokens, forward_flops=flops)

            return model(**self.model.inputs(micro)), last_stage

        return merge(
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=iter(parts),
                model=self._wrapped,
                num_microbatches=len(parts),
                seq_length=budget,  # unused: the stages tell each other their shapes
                micro_batch_size=1,
                forward_only=loss is None,
            )
        )
