"""Implements Gemma 4's attention, whose values are normalised, and which may borrow its keys."""

import torch

from megarl.models.families import gemma4
from megarl.training.attention import Packed, PackedAttention
from megarl.training.layers import RMSNorm
from megarl.training.mixers.base import MixerModule


class GemmaAttention(MixerModule):
    def build(self) -> None:
        spec = self.spec
        config = self.config
        mixer = self.layer.mixer
        assert isinstance(mixer, gemma4.GemmaAttention)
        self._dim = mixer.head_dim(spec)
        self._kv_heads = mixer.kv_heads(spec)
        # For each key-value head: its queries, and then the key and the value if it has its own.
        self._widths = [spec.heads // self._kv_heads * self._dim]
        self._widths += [self._dim] * (len(mixer.projections) - 1)

        self.linear_qkv = self.column_parallel(spec.hidden, self._kv_heads * sum(self._widths))
        self.q_layernorm = RMSNorm(config, self._dim, config.layernorm_epsilon)
        if not mixer.borrows:
            self.k_layernorm = RMSNorm(config, self._dim, config.layernorm_epsilon)
        self.core_attention = PackedAttention(config, self.layer)
        self.linear_proj = self.row_parallel(spec.heads * self._dim)

    def forward(
        self, hidden: torch.Tensor, *, packed_seq_params: Packed, borrowed: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the output, and this rank's keys and values before RoPE, [tokens, heads, dim].

        Args:
            borrowed: those of an earlier layer, stacked and in any shape.
        """
        projected = self.linear_qkv(hidden)[0].squeeze(1)
        if borrowed is None:
            query, *own = self.split_by_kv_head(projected, self._kv_heads, self._widths)
            key = self.k_layernorm(own[0])
            # Without a projection of their own, the values come from that of the keys.
            value = torch.rms_norm(own[-1], [self._dim], eps=self.config.layernorm_epsilon)
        else:
            query = projected
            key, value = borrowed.reshape(2, len(projected), -1, self._dim)
        query = self.q_layernorm(query.unflatten(1, (-1, self._dim)))
        output = self.core_attention(query, key, value, packed_seq_params=packed_seq_params)
        return self.linear_proj(output.flatten(1)[:, None])[0], [key, value]
