"""Computes a rank's experts as grouped matrix products, without Transformer Engine.

A linear layer of all the experts is one parameter. `weights.py` finds each expert's part of it, so
weight mappings and checkpoints do not depend on this.
"""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.compat import megatron_moe
from megarl.distributed import device
from megarl.models.spec import ModelSpec
from megarl.training.layers import ACTIVATIONS
from megarl.utils.errors import UserError

_ROW_ALIGNMENT = 16  # bytes; `F.grouped_mm` refuses other strides


def is_used(spec: ModelSpec, dtype: torch.dtype, wanted: bool | None) -> bool:
    """Decide whether a model's experts use grouped GEMM. `wanted` is `actor.grouped_gemm`."""
    if not spec.experts or spec.lora_experts:  # adapters hook into each expert's own layers
        return False
    multiple = _ROW_ALIGNMENT // dtype.itemsize
    is_aligned = spec.hidden % multiple == spec.ffn % multiple == 0
    if wanted is None:
        return is_aligned and device.is_gpu() and dtype == torch.bfloat16
    if wanted and not is_aligned:
        raise UserError(
            f"actor.grouped_gemm=true needs widths that are multiples of {multiple}, but this "
            f"model's hidden size is {spec.hidden} and its experts' {spec.ffn}. Leave it unset."
        )
    return wanted


def install(moe_layer: Any, activation: str) -> None:
    """Make one of Megatron's `MoELayer`s compute its experts together, not one by one.

    The new parameters hold no values until the model's weights are loaded.
    """
    moe_layer.experts = GroupedExperts(moe_layer.config, moe_layer.num_local_experts, activation)
    megatron_moe.keep_token_counts_on_device(moe_layer.token_dispatcher)


class GroupedExperts(torch.nn.Module):
    """Computes a rank's experts, each a gated MLP, in two grouped matrix products."""

    def __init__(self, config: Any, experts: int, activation: str) -> None:
        super().__init__()
        hidden = config.hidden_size
        ffn = config.moe_ffn_hidden_size
        self.linear_fc1 = _GroupedLinear(config, experts, hidden, 2 * ffn)
        self.activation = ACTIVATIONS[activation]()
        self.linear_fc2 = _GroupedLinear(config, experts, ffn, hidden)

    def forward(
        self, tokens: torch.Tensor, tokens_per_expert: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        """Return the experts' weighted outputs [tokens, hidden], and None for a bias.

        Args:
            tokens: sorted by expert, [tokens, hidden].
            tokens_per_expert: [local experts].
            probs: the router's weight for each, [tokens].
        """
        counts = tokens_per_expert.to(tokens.device, non_blocking=True)
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = self.activation(self.linear_fc1(tokens, counts, ends))
        inner = (inner * probs[:, None]).to(inner.dtype)
        return self.linear_fc2(inner, counts, ends, bias_scale=probs), None


class _GroupedLinear(torch.nn.Module):
    """Holds one linear layer of all a rank's experts.

    Attributes:
        weight: [experts, outputs, inputs].
        bias: [experts, outputs], if the model has biases. Its name exempts it from weight decay.
    """

    def __init__(self, config: Any, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        weight = torch.empty(
            experts, outputs, inputs, dtype=config.params_dtype, device=device.current()
        )
        self.weight = torch.nn.Parameter(weight)
        self.bias = None
        if config.add_bias_linear:
            self.bias = torch.nn.Parameter(weight.new_empty(experts, outputs))

    def forward(
        self,
        tokens: torch.Tensor,
        counts: torch.Tensor,
        ends: torch.Tensor,
        bias_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Apply each expert's layer to its own run of tokens: [tokens, in] to [tokens, out].

        Args:
            counts: the length of each run, [experts].
            ends: their cumulative sum, in int32.
            bias_scale: a factor on each token's bias, [tokens].
        """
        output: torch.Tensor = _GroupedProduct.apply(tokens, self.weight, counts, ends)
        if self.bias is None:
            return output
        # The biases are picked by a product: indexing would sum their gradient by atomic adds.
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        picks = (ends - counts <= rows) & (rows < ends)  # [tokens, experts], one-hot
        if bias_scale is not None:
            picks = picks * bias_scale[:, None]
        return output.addmm_(picks.to(output.dtype), self.bias)


class _GroupedProduct(torch.autograd.Function):
    """Multiplies each run of `counts[i]` tokens by `weight[i]`: [tokens, in] to [tokens, out].

    Unlike `F.grouped_mm` with its own backward pass, it is safe for experts without a token.
    """

    @staticmethod
    def forward(
        ctx: Any,
        tokens: torch.Tensor,
        weight: torch.Tensor,
        counts: torch.Tensor,
        ends: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(tokens, weight, counts, ends)
        if not len(tokens):  # under expert parallel a rank may get none
            return tokens.new_empty(0, weight.shape[1])
        return F.grouped_mm(tokens, weight.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tokens, weight, counts, ends = ctx.saved_tensors
        if not len(tokens):  # Megatron's DDP awaits a gradient for every parameter
            return torch.empty_like(tokens), torch.zeros_like(weight), None, None
        grad = grads[0].contiguous()
        grad_tokens = F.grouped_mm(grad, weight, offs=ends)
        if not ctx.needs_input_grad[1]:  # frozen under LoRA
            return grad_tokens, None, None, None
        grad_weight = F.grouped_mm(grad.T, tokens, offs=ends)  # [experts, out, in]
        # On Blackwell the kernel leaves the result of an empty group unwritten (pytorch#172439).
        grad_weight.masked_fill_((counts == 0)[:, None, None], 0)
        return grad_tokens, grad_weight, None, None
