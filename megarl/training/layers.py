"""Supplies the norms, activations and linear layers that Megatron has only from other packages."""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.distributed import device
from megarl.training import fused, kernels
from megarl.training.kernels.norm import zero_centered_norm


def summed_over_tp(parameter: Any, config: Any) -> None:
    """Have Megatron sum a replicated parameter's gradient over the tensor-parallel ranks.

    A parameter needs that if it sees only this rank's tokens or heads.
    """
    parameter.sequence_parallel = config.sequence_parallel


class RMSNorm(torch.nn.RMSNorm):
    """Applies RMSNorm, also under sequence parallel.

    Some families multiply by 1 + weight. `is_plain` marks a norm of theirs that does not.
    """

    def __init__(
        self, config: Any, hidden_size: int, eps: float, is_plain: bool = False, **_: Any
    ) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.adds_one = config.layernorm_zero_centered_gamma and not is_plain
        summed_over_tp(self.weight, config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.adds_one and kernels.is_used("norm", x):
            assert self.eps is not None
            return zero_centered_norm(x, self.weight, self.eps)
        if self.adds_one:  # in bfloat16 the sum would lose most of the weight's digits
            return self._normed(x.float(), self.weight.float() + 1).to(x.dtype)
        return self._normed(x, self.weight)

    def _normed(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if device.has_fused_norm(x):
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)
        output: torch.Tensor = fused.RmsNorm.apply(x, weight, self.eps)
        return output


class ReplicatedLinear(torch.nn.Module):
    """Applies a linear layer that every tensor-parallel rank holds whole.

    Like Megatron's layers, it returns the output and a bias, which is None.
    """

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        summed_over_tp(self.weight, config)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.linear(x, self.weight), None


class SwiGlu(torch.nn.Module):
    """Computes SwiGLU, silu(gate) * up, from their concatenation: [..., 2 * ffn] to [..., ffn]."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, both: torch.Tensor) -> torch.Tensor:
        return fused.swiglu(both)


class GeGlu(SwiGlu):
    """Computes Gemma's GeGLU, gelu(gate) * up, from the concatenation of gate and up."""

    def forward(self, both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up


class ClampedSwiGlu(SwiGlu):
    """Computes gpt-oss's clamped SwiGLU, whose input alternates between gates and values."""

    def forward(self, both: torch.Tensor) -> torch.Tensor:
        gate = both[..., ::2].clamp(max=7.0)
        up = both[..., 1::2].clamp(-7.0, 7.0)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)


ACTIVATIONS = {"swiglu": SwiGlu, "geglu": GeGlu, "clamped_swiglu": ClampedSwiGlu}
