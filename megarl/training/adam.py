"""Runs AdamW on this rank's shards, with its state on the device or on the host.

A shard is this data-parallel rank's slice of one flattened parameter, as Megatron's distributed
optimizer lists it in a parameter group. Its state is float32 master weights and two moments.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.optim.adamw import adamw

from megarl.distributed import device

MASTER = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
# The elements of state that visit the device at once, at 12 bytes each.
PIECE = 2**24

Group = dict[str, Any]
State = dict[str, torch.Tensor]  # the master and the moments by their names, each [shard]


class Adam(Protocol):
    """Updates the weights from the shards' gradients. `steps` counts the updates so far."""

    def gradient(self, shard: torch.Tensor) -> torch.Tensor:
        """Return a shard's gradient, once Megatron has prepared it."""

    def step(self, steps: int) -> None:
        """Update this rank's shards, and gather the other ranks'."""

    def state(self, part: Any, group: Group, shard: torch.Tensor, steps: int) -> State:
        """Return a shard's state, to read or write. `part` is its Megatron optimizer."""

    def copy_masters_to_weights(self) -> None:
        """Set this rank's slices of the weights from their masters."""

    def on_device(self) -> list[torch.Tensor]:
        """Return all state that takes device memory beside the weights."""


class DeviceAdam:
    """Leaves the state and the update to Megatron. The shards are the masters."""

    def __init__(self, megatron: Any) -> None:
        self._megatron = megatron

    def gradient(self, shard: Any) -> torch.Tensor:
        gradient: torch.Tensor = shard.grad
        return gradient

    def step(self, steps: int) -> None:
        self._megatron.step_with_ready_grads()

    def state(self, part: Any, group: Group, shard: torch.Tensor, steps: int) -> State:
        kept = part.optimizer.state[shard]
        if not kept:  # Adam has not yet taken a step
            kept.update({moment: torch.zeros_like(shard) for moment in MOMENTS})
            if isinstance(part.optimizer, torch.optim.AdamW):
                kept["step"] = torch.tensor(float(steps), device=shard.device)
            else:  # Apex and Transformer Engine count by group
                group["step"] = steps
        return {MASTER: shard} | {moment: kept[moment] for moment in MOMENTS}

    def copy_masters_to_weights(self) -> None:
        for part in self._megatron.chained_optimizers:
            part._copy_main_params_to_model_params()

    def on_device(self) -> list[torch.Tensor]:
        tensors = []
        for part in self._megatron.chained_optimizers:
            if part.config.bf16:  # in float32 the masters are the weights themselves
                tensors += part.get_parameters()
            for kept in part.optimizer.state.values():
                tensors += [kept[moment] for moment in MOMENTS if moment in kept]
        return tensors


class HostAdam:
    """Keeps the state in one pinned host buffer, and streams it through the device for an update.

    The device runs the same kernel as torch's AdamW, so the results are the same. Megatron's own
    `optimizer_cpu_offload` computes on the CPU, and pins a copy of the gradients too.

    Args:
        groups: of a Megatron optimizer without masters, whose shards are views of the weights.
        chunks: the model's chunks, wrapped for data parallel.
    """

    def __init__(self, groups: Sequence[Group], chunks: Sequence[Any]) -> None:
        self._groups = groups
        self._chunks = chunks
        shards = [shard for group in groups for shard in group["params"]]
        sizes = [len(shard) for shard in shards for _ in _kept_for(shard)]
        buffer = device.host_bytes(4 * sum(sizes)).view(torch.float32).zero_()
        views = iter(buffer.split(sizes))
        self._states = {shard: {name: next(views) for name in _kept_for(shard)} for shard in shards}
        for shard, master in self._masters():
            master.copy_(shard.float(), non_blocking=True)
        device.synchronize()

    def gradient(self, shard: Any) -> torch.Tensor:
        gradient: torch.Tensor = shard.decoupled_grad
        return gradient

    def step(self, steps: int) -> None:
        for group in self._groups:
            for shard in group["params"]:
                for piece in _pieces(shard):
                    self._update(group, shard, piece, steps)
        for chunk in self._chunks:
            chunk.start_param_sync()
        device.synchronize()  # so that the host may read and write the state between any two calls

    def _update(self, group: Group, shard: torch.Tensor, piece: slice, steps: int) -> None:
        weight = shard.detach()[piece]
        on_host = {name: tensor[piece] for name, tensor in self._states[shard].items()}
        visiting = {name: _uploaded(tensor, weight.device) for name, tensor in on_host.items()}
        adamw(
            params=[visiting.get(MASTER, weight)],
            grads=[self.gradient(shard)[piece]],
            exp_avgs=[visiting["exp_avg"]],
            exp_avg_sqs=[visiting["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), steps, dtype=torch.float32, device=weight.device)],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        if MASTER in visiting:
            weight.copy_(visiting[MASTER])
        for name, tensor in on_host.items():
            tensor.copy_(visiting[name], non_blocking=True)

    def state(self, part: Any, group: Group, shard: torch.Tensor, steps: int) -> State:
        return {MASTER: shard} | self._states[shard]

    def copy_masters_to_weights(self) -> None:
        for weight, master in self._masters():
            weight.copy_(_uploaded(master, weight.device))
        device.synchronize()

    def on_device(self) -> list[torch.Tensor]:
        return []

    def _masters(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each piece of the weights that has a master on the host, with that master."""
        for shard, state in self._states.items():
            if MASTER in state:
                yield from ((shard[piece], state[MASTER][piece]) for piece in _pieces(shard))


def _kept_for(shard: torch.Tensor) -> tuple[str, ...]:
    """Name what the host keeps for a shard. Weights in float32 are their own masters."""
    return MOMENTS if shard.dtype == torch.float32 else (MASTER, *MOMENTS)


def _pieces(shard: torch.Tensor) -> Iterator[slice]:
    return (slice(start, start + PIECE) for start in range(0, len(shard), PIECE))


def _uploaded(tensor: torch.Tensor, target: torch.device) -> torch.Tensor:
    return tensor.to(target, non_blocking=True, copy=True)
