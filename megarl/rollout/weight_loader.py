"""Copies a stream of Hugging Face tensors into a running vLLM engine."""

from collections.abc import Iterator
from typing import Any

import torch

from megarl.distributed import device
from megarl.models.files import NamedTensors
from megarl.models.spec import ModelSpec


def _refresh_tied_head(model: Any) -> None:
    # Some kernels work on a packed copy of a weight, and a reload leaves a tied head's copy stale.
    model.lm_head.quant_method.process_weights_after_loading(model.lm_head)


def _forget_expert_kernels(model: Any) -> None:
    # The CPU's kernel reads packed weights, and vLLM packs them only when it builds the kernel.
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel = None


def load_weights(vllm: Any, spec: ModelSpec, tensors: NamedTensors) -> None:
    """vLLM only logs a missing tensor, so each one is accounted for here."""
    awaited = spec.tensor_shapes()

    def checked() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if awaited.pop(name, None) != tuple(tensor.shape):
                raise RuntimeError(f"weight sync: {name} is unknown, repeated or misshapen")
            yield name, tensor

    if spec.experts and not device.is_gpu():
        vllm.apply_model(_forget_expert_kernels)
    vllm.collective_rpc("reload_weights", kwargs={"weights_iterator": checked()})
    if awaited:
        raise RuntimeError(f"weight sync: the engine did not get {', '.join(awaited)}")
    if spec.tied:
        vllm.apply_model(_refresh_tied_head)
