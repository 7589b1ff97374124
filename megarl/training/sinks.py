"""Adds attention sinks (Xiao et al., 2023) to flash attention, which has none.

A sink is one more logit for each head, which takes attention and gives no value. It leaves the keys
the share sigmoid(lse - sink), where lse is their logits' log-sum-exp. Flash attention's backward
kernel rebuilds the attention weights from the output and the log-sum-exp. Given both with the sink
included, it computes the gradients of attention with sinks.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen


def attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, options: dict[str, Any]
) -> Tensor:
    """Return variable-length flash attention with a sink for each head, [tokens, heads, dim].

    Args:
        sinks: [heads].
        options: the other arguments of `varlen_attn`, by name.
    """
    output: Tensor = _WithSinks.apply(query, key, value, sinks, options)
    return output


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, options: dict[str, Any]
    ) -> Tensor:
        output, lse = varlen.varlen_attn(
            query, key, value, return_aux=varlen.AuxRequest(lse=True), **options
        )
        output.mul_(torch.sigmoid(lse - sinks[:, None]).T[..., None])
        lse = torch.logaddexp(lse, sinks[:, None].float())  # [heads, tokens]
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        options = ctx.options
        grad = grads[0].contiguous()
        of_inputs = torch.ops.torch_attn._varlen_attn_backward(
            *(grad, query, key, value, output, lse),
            *(options[name] for name in ("cu_seq_q", "cu_seq_k", "max_q", "max_k")),
            is_causal=options["window_size"] == (-1, 0),
            rng_state=lse.new_empty(2, dtype=torch.uint64),  # read only for dropout
            scale=options["scale"],
            window_size=list(options["window_size"]),
        )
        along_output = (grad * output).sum(dim=-1, dtype=torch.float32).T
        grad_sinks = -((sinks[:, None] - lse).exp() * along_output).sum(dim=1)
        return *of_inputs, grad_sinks.to(sinks.dtype), None
