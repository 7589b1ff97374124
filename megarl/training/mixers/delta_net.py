"""Implements the gated delta net of Qwen3.5 (Yang et al., 2024): linear attention with a state."""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.distributed import device
from megarl.training import context_parallel, kernels
from megarl.training.attention import Packed
from megarl.training.kernels import linear_attention
from megarl.training.layers import RMSNorm
from megarl.training.mixers import delta_rule, fused_delta
from megarl.training.mixers.base import MixerModule
from megarl.training.packing import Layout


class DeltaNet(MixerModule):
    """Computes a gated delta net on a packed row.

    Under context parallel (CP) the convolution and the delta rule see all tokens of this rank's
    heads. The projections, the norm and the gate see all heads of this rank's tokens.
    """

    def build(self) -> None:
        size = self.spec.size
        key_width = size("linear_key_width")
        value_width = size("linear_value_width")
        heads = size("linear_value_heads")

        # Queries, keys and values; the output's gate; the writing strength; the decay's step.
        widths = [key_width, key_width, value_width, value_width, heads, heads]
        self._widths = [width // self.tp for width in widths]
        self._key_heads = size("linear_key_heads") // self.tp
        self._value_heads = heads // self.tp

        self.linear_in = self.column_parallel(self.spec.hidden, sum(widths))
        self.convolution = self.sharded_parameter(sum(widths[:3]), 1, size("kernel"))
        self.log_rate = self.sharded_parameter(heads)
        self.step_bias = self.sharded_parameter(heads)
        eps = self.config.layernorm_epsilon
        self.output_norm = RMSNorm(self.config, size("linear_value_dim"), eps, is_plain=True)
        self.linear_proj = self.row_parallel(value_width)

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: Packed, **_: Any) -> Any:
        layout = packed_seq_params.layout
        projected = self.linear_in(hidden)[0].squeeze(1)
        is_fused = kernels.is_used("delta_net", projected)
        is_fused = is_fused and device.has_linear_attention_kernel(projected)

        # Each is [tokens, heads, dim]. The strength and the step have one number for each head.
        query, key, *others = projected.split(self._widths, dim=-1)
        query, key = (part.unflatten(1, (self._key_heads, -1)) for part in (query, key))
        value, gate, strength, step = (
            part.unflatten(1, (self._value_heads, -1)) for part in others
        )
        inputs = [query, key, value, strength, step]
        if context_parallel.size() == 1:
            output = self._scanned(inputs, layout, is_fused)
        else:
            inputs = context_parallel.to_all_tokens_at_once(inputs)
            output = context_parallel.to_all_heads(self._scanned(inputs, layout, is_fused))
            gate = gate.contiguous()  # a view would keep all of `projected` for the backward pass

        if is_fused:
            eps = self.config.layernorm_epsilon
            gated = linear_attention.gated_norm(output, gate, self.output_norm.weight, eps)
        else:
            gated = self.output_norm(output) * F.silu(gate)
        return self.linear_proj(gated.flatten(1)[:, None])

    def _scanned(self, inputs: list[torch.Tensor], layout: Layout, is_fused: bool) -> torch.Tensor:
        """Run the convolution and the delta rule over the whole row, for this rank's heads.

        Args:
            inputs: the queries, keys, values, strengths and steps, each [tokens, heads, dim].
            is_fused: uses flash-linear-attention's kernels, in place of plain torch.

        Returns:
            The outputs, [tokens, heads, value dim].
        """
        *unconvolved, strength, step = inputs
        convolve = fused_delta.convolve if is_fused else convolved
        weights = self.convolution.squeeze(1).split(self._widths[:3])
        head_counts = (self._key_heads, self._key_heads, self._value_heads)
        qkv = []
        # One call for each of the three, since the delta rule would copy slices of a single result.
        for part, weight, heads in zip(unconvolved, weights, head_counts, strict=True):
            own_weight = context_parallel.own_heads(weight, heads)
            qkv.append(convolve(part.flatten(1), own_weight, layout).view(part.shape))

        log_rate = context_parallel.own_heads(self.log_rate, self._value_heads)
        step_bias = context_parallel.own_heads(self.step_bias, self._value_heads)
        log_decay = -log_rate.float().exp() * F.softplus(step.squeeze(2).float() + step_bias)
        scan = fused_delta.scan if is_fused else delta_rule.scan
        return scan(layout, *qkv, log_decay, strength.squeeze(2).sigmoid())


def convolved(inputs: torch.Tensor, weight: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return the SiLU of a causal convolution along each token's history, [tokens, channels].

    Args:
        weight: [channels, width], with the last column for the token itself.
    """
    *earlier, latest = weight.float().unbind(dim=1)
    shifted = F.pad(inputs, (0, 0, 0, 1))  # the extra row of zeros stands before each sequence
    total = inputs * latest
    for factor in reversed(earlier):
        shifted = shifted.index_select(0, layout.previous)
        total = torch.addcmul(total, shifted[:-1], factor)
    return F.silu(total.to(inputs.dtype))
