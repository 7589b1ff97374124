"""Copies a stream of Hugging Face tensors into a running vLLM engine."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from megarl.compat import vllm_reload
from megarl.distributed import device
from megarl.models.rounding import round_stochastically
from megarl.models.spec import ModelSpec
from megarl.models.storage import NamedTensors, stored_name


def load_weights(vllm: Any, spec: ModelSpec, tensors: NamedTensors) -> None:
    """Replace all weights of a running vLLM engine. A missing or repeated tensor is an error.

    Args:
        vllm: vLLM's `LLMEngine`, with no batch in flight.
        spec: the model, without adapters.
        tensors: every tensor, whole and under its Hugging Face name.
    """
    awaited = spec.tensor_shapes() | spec.fixed_shapes()  # vLLM only logs a missing tensor
    sinks: list[torch.Tensor] = []
    is_bfloat16_only = spec.family.engine_dtype == torch.bfloat16

    def checked() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if awaited.pop(name, None) != tensor.shape:
                raise RuntimeError(f"weight sync: {name} is unknown, repeated or misshapen")
            if name.endswith(".sinks") and spec.family.model_type == "gpt_oss":
                sinks.append(tensor.clone())
            if is_bfloat16_only and tensor.dtype == torch.float32 and tensor.ndim == 2:
                # vLLM would round to the nearest value, and lose a float32 trainer's small updates.
                tensor = round_stochastically(name, tensor)
            yield spec.family.for_engine(name, tensor)

    stream = checked()
    # Under vLLM's expert parallel a rank holds only some experts, and picks them out by name.
    if spec.experts and not vllm.vllm_config.parallel_config.enable_expert_parallel:
        stream = stack_experts(spec, stream)
    if spec.tower:
        stream = ((stored_name(spec, name), tensor) for name, tensor in stream)
    if spec.has_experts and not device.is_gpu():
        vllm.apply_model(vllm_reload.forget_expert_kernels)
    if spec.family.head_name.replace("weight", "bias") in awaited:
        vllm.apply_model(vllm_reload.add_head_bias)
    vllm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
    if awaited:
        raise RuntimeError(f"weight sync: the engine did not get {', '.join(awaited)}")
    if spec.tower:
        vllm_reload.forget_encoded_images(vllm)
    if sinks:
        vllm.apply_model(lambda model: vllm_reload.copy_sinks(model, sinks))
    if spec.tied and not device.is_gpu():
        vllm.apply_model(vllm_reload.repack_tied_head)


def stack_experts(spec: ModelSpec, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a model's tensors with each layer's experts stacked, as [experts, outputs, inputs].

    vLLM spends far longer on each tensor of a reload than the copy takes. It loads a stack in one
    copy when that comes under the first expert's name. Under a fused name, such as `gate_up_proj`,
    it would loop over the experts again.
    """
    place_of: dict[str, tuple[str, int]] = {}  # an expert's tensor -> its stack's name, its row
    for index, layer in enumerate(spec.layer_specs):
        for source in (name for mapping in layer.expert for name in mapping.sources):
            names = [f"model.layers.{index}.{source.format(row)}" for row in range(spec.experts)]
            place_of.update((name, (names[0], row)) for row, name in enumerate(names))

    stacks: dict[str, torch.Tensor] = {}
    filled: Counter[str] = Counter()
    for name, tensor in tensors:
        if name not in place_of:
            yield name, tensor
            continue
        stack, row = place_of[name]
        if stack not in stacks:
            stacks[stack] = tensor.new_empty(spec.experts, *tensor.shape)
        stacks[stack][row] = tensor  # copied now, so that the trainer's bucket can be freed
        filled[stack] += 1
        if filled[stack] == spec.experts:
            yield stack, stacks.pop(stack)
