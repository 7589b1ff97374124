"""Implements the gated delta net of Qwen3.5 (Yang et al., 2024): linear attention with a state."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from megarl.distributed import device
from megarl.training import kernels
from megarl.training.attention import Packed
from megarl.training.kernels import linear_attention
from megarl.training.layers import RMSNorm
from megarl.training.mixers import delta_rule, fused_delta
from megarl.training.mixers.base import MixerModule
from megarl.training.packing import Layout


class DeltaNet(MixerModule):
    def build(self) -> None:
        size = self.spec.size
        key_width = size("linear_key_width")
        value_width = size("linear_value_width")
        heads = size("linear_value_heads")
        qkv_width = 2 * key_width + value_width

        # Queries, keys and values; the output's gate; the writing strength; the decay's step.
        projections = [qkv_width, value_width, heads, heads]
        self._gate_widths = [width // self.tp for width in projections[1:]]
        self._qkv_widths = [width // self.tp for width in (key_width, key_width, value_width)]
        self._key_heads = size("linear_key_heads") // self.tp

        self.linear_in = self.column_parallel(self.spec.hidden, sum(projections))
        self.convolution = self.sharded_parameter(qkv_width, 1, size("kernel"))
        self.log_rate = self.sharded_parameter(heads)
        self.step_bias = self.sharded_parameter(heads)
        eps = self.config.layernorm_epsilon
        self.output_norm = RMSNorm(self.config, size("linear_value_dim"), eps, is_plain=True)
        self.linear_proj = self.row_parallel(value_width)

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: Packed, **_: Any) -> Any:
        layout = packed_seq_params.layout
        projected = self.linear_in(hidden)[0].squeeze(1)
        is_fused = kernels.is_used("delta_net", projected)
        if is_fused and device.has_linear_attention_kernel(projected):
            gated = self._fused(projected, layout)
        else:
            gated = self._plain(projected, layout)
        return self.linear_proj(gated[:, None])

    def _plain(self, projected: torch.Tensor, layout: Layout) -> torch.Tensor:
        """Compute the gated output [tokens, value width] from the input projection, in torch."""
        widths = [sum(self._qkv_widths), *self._gate_widths]
        qkv, gate, strength, step = projected.split(widths, dim=-1)
        qkv = F.silu(convolved(qkv, self.convolution.squeeze(1), layout))
        inputs = self._inputs_of_rule(qkv.split(self._qkv_widths, dim=-1), strength, step)
        output: torch.Tensor = self.output_norm(delta_rule.scan(layout, *inputs))
        return output.flatten(1) * F.silu(gate)

    def _fused(self, projected: torch.Tensor, layout: Layout) -> torch.Tensor:
        """Compute what `_plain` does, with flash-linear-attention's kernels."""
        *qkv, gate, strength, step = projected.split(self._qkv_widths + self._gate_widths, dim=-1)
        # One call for each of the three, since the delta rule would copy slices of a single result.
        weights = self.convolution.squeeze(1).split(self._qkv_widths)
        qkv = [fused_delta.convolve(*pair, layout) for pair in zip(qkv, weights, strict=True)]
        output = fused_delta.scan(layout, *self._inputs_of_rule(qkv, strength, step))
        gate = gate.unflatten(-1, output.shape[1:])
        eps = self.config.layernorm_epsilon
        return linear_attention.gated_norm(output, gate, self.output_norm.weight, eps).flatten(1)

    def _inputs_of_rule(
        self, qkv: Sequence[torch.Tensor], strength: torch.Tensor, step: torch.Tensor
    ) -> list[torch.Tensor]:
        """Return queries, keys and values by head, the decay's log, and the writing strength."""
        query, key, value = qkv
        return [
            query.unflatten(-1, (self._key_heads, -1)),
            key.unflatten(-1, (self._key_heads, -1)),
            value.unflatten(-1, (strength.shape[1], -1)),
            -self.log_rate.float().exp() * F.softplus(step.float() + self.step_bias),
            strength.sigmoid(),
        ]


def convolved(inputs: torch.Tensor, weight: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Apply a causal depthwise convolution to [tokens, channels], along each token's history.

    Args:
        weight: [channels, width], with the last column for the token itself.
    """
    *earlier, latest = weight.float().unbind(dim=1)
    shifted = F.pad(inputs, (0, 0, 0, 1))  # the extra row of zeros stands before each sequence
    total = inputs * latest
    for factor in reversed(earlier):
        shifted = shifted.index_select(0, layout.previous)
        total = torch.addcmul(total, shifted[:-1], factor)
    return total.to(inputs.dtype)
