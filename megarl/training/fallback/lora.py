"""Adds LoRA adapters to the linear layers of transformers' model, as forward hooks."""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.training.lora import StartingPoint, add_update, dither_for


class ModuleAdapters(StartingPoint):
    """Applies the trainable matrices `lora_a` and `lora_b` of some linear layers.

    Args:
        modules: the layers by name, which have those matrices already.
        scale: LoRA's alpha over its rank.
    """

    def __init__(self, modules: dict[str, Any], scale: float) -> None:
        self._scale = scale
        for name, module in modules.items():
            dither = dither_for(name, len(module.lora_b)).to(module.lora_b)
            module.register_buffer("dither", dither, persistent=False)
            module.register_forward_hook(self._add_adapter)

    def _add_adapter(
        self, module: Any, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        matrices = self.matrices_of(module)
        if matrices is None:
            return output
        lora_a, lora_b = matrices
        low_rank = F.linear(inputs[0], lora_a) * self._scale
        return add_update(output, F.linear(low_rank, lora_b), module.dither)
