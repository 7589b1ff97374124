"""Implements the gated delta net of Qwen3.5 (Yang et al., 2024): linear attention with a state."""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.training.attention import Packed
from megarl.training.layers import RMSNorm
from megarl.training.mixers import delta_rule
from megarl.training.mixers.base import MixerModule


class DeltaNet(MixerModule):
    def build(self) -> None:
        size = self.spec.size
        key_width = size("linear_key_width")
        value_width = size("linear_value_width")
        heads = size("linear_value_heads")
        qkv_width = 2 * key_width + value_width

        # Queries, keys and values; the output's gate; the writing strength; the decay's step.
        projections = [qkv_width, value_width, heads, heads]
        self._projection_widths = [width // self.tp for width in projections]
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
        qkv, gate, strength, step = projected.split(self._projection_widths, dim=-1)
        qkv = F.silu(self._convolved(qkv, layout.previous))
        query, key, value = qkv.split(self._qkv_widths, dim=-1)

        heads = strength.shape[1]
        query = self._unit_heads(query, heads)
        key = self._unit_heads(key, heads)
        value = value.unflatten(-1, (heads, -1))
        log_decay = -self.log_rate.float().exp() * F.softplus(step.float() + self.step_bias)
        output = delta_rule.scan(layout, query, key, value, log_decay, strength.sigmoid())

        gated = self.output_norm(output).flatten(1) * F.silu(gate)
        return self.linear_proj(gated[:, None])

    def _convolved(self, inputs: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
        """Apply a causal depthwise convolution to [tokens, channels], along each token's history.

        Args:
            previous: for each token the index of the one before it, as in `Layout.previous`.
        """
        *earlier, latest = self.convolution[:, 0].float().unbind(dim=1)
        shifted = F.pad(inputs, (0, 0, 0, 1))  # the extra row of zeros stands before each sequence
        total = inputs * latest
        for weight in reversed(earlier):
            shifted = shifted.index_select(0, previous)
            total = torch.addcmul(total, shifted[:-1], weight)
        return total.to(inputs.dtype)

    def _unit_heads(self, flat: torch.Tensor, value_heads: int) -> torch.Tensor:
        """Split queries or keys into L2-normalised heads, and repeat them to match the value heads.

        This takes [tokens, key heads * dim] to [tokens, value heads, dim].
        """
        exact = flat.unflatten(-1, (self._key_heads, -1)).float()
        unit: torch.Tensor = exact * (exact.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
        return unit.to(flat.dtype).repeat_interleave(value_heads // self._key_heads, dim=1)
