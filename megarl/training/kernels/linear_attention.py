"""Holds every call into flash-linear-attention (fla), as plain functions on tensors.

fla is imported only inside them, since it is optional and looks for a GPU as it is imported.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.training.packing import upload

CHUNK = 64  # fla's default, for the convolution and the delta rule


class Spans(NamedTuple):
    """Describes segments of tokens that stand end to end, in the form that fla takes.

    With all three given, fla does not make the host wait for the GPU.

    Attributes:
        cu_seqlens: where each segment starts, and last where they end, [segments + 1].
        cu_seqlens_cpu: the same on the host.
        chunk_indices: each chunk's segment, and its number within that, [chunks, 2].
    """

    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    chunk_indices: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Spans":
        on_host = torch.tensor([0, *itertools.accumulate(lengths)])
        chunks = [
            (segment, start // CHUNK)
            for segment, length in enumerate(lengths)
            for start in range(0, length, CHUNK)
        ]
        cu_seqlens, chunk_indices = upload([on_host, torch.tensor(chunks).flatten()], device)
        return cls(cu_seqlens, on_host, chunk_indices.view(-1, 2))


def convolve(inputs: Tensor, weight: Tensor, history: Tensor | None, spans: Spans) -> Tensor:
    """Return the SiLU of a causal depthwise convolution along each segment, [tokens, channels].

    Args:
        inputs: [tokens, channels]. A slice of wider rows is not copied.
        weight: [channels, width].
        history: the inputs before each segment, the latest last, [segments, channels, width].
            None stands for zeros.
    """
    from fla.modules.causal_conv1d import causal_conv1d

    output: Tensor
    output, _ = causal_conv1d(
        inputs[None], weight, initial_state=history, activation="silu", **spans._asdict()
    )
    return output.squeeze(0)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    states: Tensor | None,
    spans: Spans,
    returns_states: bool,
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule along each segment, on L2-normalised queries and keys.

    Args:
        query, key: not yet normalised, [tokens, key heads, key dim].
        value: [tokens, heads, value dim], like the output.
        log_decay, strength: [tokens, heads].
        states: float32, before each segment, [segments, heads, key dim, value dim]. None is zeros.

    Returns:
        The output, and with `returns_states` the state after each segment.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, last_states = chunk_gated_delta_rule(
        q=query[None],
        k=key[None],
        v=value[None],
        g=log_decay[None],
        beta=strength[None],
        initial_state=states,
        output_final_state=returns_states,
        use_qk_l2norm_in_kernel=True,
        **spans._asdict(),
    )
    return output.squeeze(0), last_states


def gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return RMSNorm(heads) * weight * silu(gate). All but the weight are [tokens, heads, dim]."""
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    output: Tensor = rms_norm_gated(heads, gate, weight, None, eps=eps)
    return output
