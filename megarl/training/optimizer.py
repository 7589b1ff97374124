"""Accumulates gradients and runs AdamW, on Megatron's DDP and distributed optimizer (ZeRO-1)."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from megarl.compat import megatron_cpu, megatron_optimizer
from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.training.adam import Adam, DeviceAdam, HostAdam
from megarl.training.offload import Offload
from megarl.utils.errors import UserError


class Optimizer:
    """Owns a model's gradients, float32 master weights and Adam's moments.

    It copies the masters from the model, so the weights must be loaded before.
    """

    def __init__(self, chunks: Sequence[Any], config: ActorConfig, dp_size: int) -> None:
        self._model_config = chunks[0].config
        self._max_norm = config.grad_clip
        # A rank that gives some parameter no gradient would reduce in another order.
        self._overlaps = dp_size > 1 and not chunks[0].may_skip_parameters
        self.steps = 0  # Adam's count, for its bias correction
        self.has_gradients = False
        self._is_reducing = False
        dtype = self._model_config.params_dtype
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=self._overlaps,
            bucket_size=device.weights_per_bucket(),
        )
        on_host = config.optimizer_offload
        config_class = megatron_optimizer.ConfigWithoutMasters if on_host else OptimizerConfig
        adam = config_class(
            lr=config.lr,
            adam_beta1=config.adam_betas[0],
            adam_beta2=config.adam_betas[1],
            adam_eps=config.adam_eps,
            weight_decay=config.weight_decay,
            clip_grad=0.0,  # `step` clips, once it has seen that the norm is finite
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        with megatron_cpu.cuda_names():
            self.wrapped = [DistributedDataParallel(self._model_config, ddp, c) for c in chunks]
            self.megatron = get_megatron_optimizer(
                adam, self.wrapped, use_gloo_process_groups=False
            )
        groups = self.megatron.param_groups
        megatron_optimizer.finish_groups(groups, config.weight_decay)
        self.adam: Adam = HostAdam(groups, self.wrapped) if on_host else DeviceAdam(self.megatron)

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """This context manager accumulates its backward passes' gradients until the next step.

        The sum over data-parallel ranks is taken in place, so only once. If `is_last` promises that
        no other pass follows, it overlaps with the last backward pass. Otherwise `step` takes it.
        """
        if self._is_reducing:
            raise UserError("after forward_backward with is_last=True, call optim_step")
        if not self.has_gradients:
            for chunk in self.wrapped:
                chunk.zero_grad_buffer()
            self.megatron.zero_grad()
            self.has_gradients = True
        pauses = [chunk.no_sync for chunk in self.wrapped] if self._overlaps else []
        with contextlib.ExitStack() as stack:
            if is_last and pauses:  # Megatron's schedule lifts the pause at the right moment
                self._model_config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
            else:
                self._model_config.no_sync_func = None
                for pause in pauses:
                    stack.enter_context(pause())
            try:
                yield
            except BaseException as error:  # or a second try would count some micro-batches twice
                self.has_gradients = False
                error.add_note("All gradients since the last optim_step have been dropped.")
                raise
        self._is_reducing = is_last

    def step(self, lr: float) -> float:
        """Clip the gradients, take an AdamW step, and return the gradient norm before clipping.

        If the norm is not finite, nothing is updated.
        """
        if not self.has_gradients:
            return 0.0
        norm = self.reduce_gradients()
        for group in self.megatron.param_groups:
            group["lr"] = lr
        if math.isfinite(norm):  # it is reduced over all ranks, so all of them skip together
            with megatron_cpu.cuda_names(), torch.no_grad():
                self._clip(norm)
                self.adam.step(self.steps)
            self.steps += 1
        return norm

    def reduce_gradients(self) -> float:
        """Sum the gradients over the ranks and return their norm. The next pass starts afresh."""
        if self._overlaps and not self._is_reducing:
            for chunk in self.wrapped:
                chunk.start_grad_sync()
        # Without a token count Megatron leaves the gradients as the loss scaled them.
        finalize_model_grads(self.wrapped, None)
        self.has_gradients = False
        self._is_reducing = False
        with megatron_cpu.cuda_names(), torch.no_grad():
            self.megatron.prepare_grads()
        return self.gradient_norm()

    def gradient_shards(self) -> list[torch.Tensor]:
        """Return this rank's slices of the reduced gradients, to read or to write."""
        shards = (shard for group in self.megatron.param_groups for shard in group["params"])
        return [self.adam.gradient(shard) for shard in shards]

    def gradient_norm(self) -> float:
        """Return the norm of all ranks' `gradient_shards`."""
        with megatron_cpu.cuda_names(), torch.no_grad():
            return float(self.megatron.get_grad_norm())

    def _clip(self, norm: float) -> None:
        gradients = self.gradient_shards() if 0 < self._max_norm < norm else []
        if gradients:
            torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))

    def offload(self, offload: Offload) -> None:
        """Move the gradients, the master weights and Adam's moments off the device."""
        buffers = [b for c in self.wrapped for b in (*c.buffers, *c.expert_parallel_buffers)]
        gradients = [buffer.grad_data for buffer in buffers]
        if self.has_gradients:
            offload.move("gradients", gradients)
        else:
            offload.drop(gradients)
        offload.move("state", self.adam.on_device())

    def state_of(self, parameter: torch.Tensor) -> Iterator[tuple[str, int, torch.Tensor]]:
        """Yield this data-parallel rank's slice of a parameter's master weights and Adam's moments.

        Each comes with its name, and with where it starts in the flattened parameter.
        """
        for part in self.megatron.chained_optimizers:
            if parameter not in part.model_param_group_index_map:
                continue
            number, index = part.model_param_group_index_map[parameter]
            group = part.param_groups[number]
            start = part._get_model_param_range_map(parameter)["param"].start
            state = self.adam.state(part, group, group["params"][index], self.steps)
            yield from ((name, start, tensor) for name, tensor in state.items())
