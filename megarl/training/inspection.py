"""Reads gradients and memory use out of a model's optimizer, for `megarl selftest` and tests."""

import torch

from megarl.training.engine import TrainEngine


def whole_gradients(engine: TrainEngine) -> dict[str, torch.Tensor]:
    """Return the last step's clipped gradients on every rank, under Hugging Face's names."""
    parts = engine.optimizer.megatron.chained_optimizers

    def gradient(parameter: torch.Tensor) -> torch.Tensor:
        whole = torch.zeros(parameter.numel(), device=parameter.device)
        part = parts[0 if getattr(parameter, "allreduce", True) else -1]  # experts have their own
        if parameter in part.model_param_gbuf_map:
            own = part._get_model_param_range_map(parameter)["param"]
            group, index = part.model_param_group_index_map[parameter]
            shard = part.param_groups[group]["params"][index]
            whole[own.start : own.end] = engine.optimizer.adam.gradient(shard)
        torch.distributed.all_reduce(whole, group=part.data_parallel_group)
        return whole.view(parameter.shape)

    named = dict(engine.implementation.stream(gradient, torch.float32))
    return {name: named[name].cpu() for name in engine.spec.tensor_shapes()}


def bytes_on_device(engine: TrainEngine) -> int:
    """Return the device memory of a model's weights, gradients, master weights and moments."""
    tensors = [parameter for chunk in engine.chunks for parameter in chunk.parameters()]
    tensors += [p.main_grad for p in tensors if hasattr(p, "main_grad")]
    if engine.has_optimizer:
        for part in engine.optimizer.megatron.chained_optimizers:
            tensors += part.get_parameters()
            for state in part.optimizer.state.values():
                tensors += [tensor for tensor in state.values() if tensor.ndim]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
