"""Implements multi-head latent attention (DeepSeek-AI, 2024): keys and values share one latent."""

from typing import Any

import torch
from megatron.core import tensor_parallel

from megarl.training.attention import Packed, PackedAttention
from megarl.training.layers import ReplicatedLinear, RMSNorm
from megarl.training.mixers.base import MixerModule

_EPS = 1e-6  # of the latents' norms, which transformers does not take from the config


class LatentAttention(MixerModule):
    def build(self) -> None:
        spec = self.spec
        config = self.config
        size = spec.size
        q_rank = size("q_rank")  # 0 if the queries have no latent
        if q_rank:
            self.q_down = ReplicatedLinear(config, spec.hidden, q_rank)
            self.q_norm = RMSNorm(config, q_rank, _EPS)
        self.q_up = self.column_parallel(q_rank or spec.hidden, spec.query_width)
        self.kv_down = ReplicatedLinear(config, spec.hidden, size("kv_down_width"))
        self.kv_norm = RMSNorm(config, size("kv_rank"), _EPS)
        self.kv_up = self.column_parallel(size("kv_rank"), size("kv_up_width"))
        self.core_attention = PackedAttention(config, self.layer)
        self.linear_proj = self.row_parallel(size("value_width"))

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: Packed, **_: Any) -> Any:
        spec = self.spec
        heads = spec.heads // self.tp
        # RoPE turns only some dims of each query and key.
        rotated = spec.size("kv_down_width") - spec.size("kv_rank")
        plain = spec.head_dim - rotated

        source = self.q_norm(self.q_down(hidden)[0]) if spec.size("q_rank") else hidden
        query = self.q_up(source)[0].squeeze(1).unflatten(-1, (heads, -1))
        latent, shared_key = self.kv_down(hidden)[0].split([spec.size("kv_rank"), rotated], dim=-1)
        keys_and_values = self.kv_up(self.kv_norm(latent))[0].squeeze(1).unflatten(-1, (heads, -1))
        # The rotated part of the key is the same for all heads, [tokens, 1, rotated].
        shared_key = tensor_parallel.gather_from_sequence_parallel_region(shared_key.contiguous())
        output = self.core_attention(
            _joined(query[..., plain:], query[..., :plain]),
            _joined(shared_key.expand(-1, heads, -1), keys_and_values[..., :plain]),
            keys_and_values[..., plain:],
            packed_seq_params=packed_seq_params,
        )
        return self.linear_proj(output.flatten(1)[:, None])


def _joined(rotated: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """Join a head's rotated and plain dims in the order that the attention layer's RoPE expects.

    DeepSeek rotates pairs of neighbours, and `PackedAttention` the first half against the second.
    """
    return torch.cat([rotated[..., ::2], rotated[..., 1::2], plain], dim=-1)
