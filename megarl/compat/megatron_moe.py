"""Patches Megatron's mixture-of-experts layer."""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher


def define_router_gemm() -> None:
    """Define a name that Megatron 0.16's router reads, but has only with Transformer Engine."""
    vars(moe_utils).setdefault("te_general_gemm", None)


class _SingleRankDispatcher(MoEAlltoAllTokenDispatcher):
    """Dispatches tokens to experts that are all on this rank, without waiting for the GPU.

    The first permutation already puts them in the experts' order. Megatron would still wait for the
    token counts to reach the host, to sort them a second time.
    """

    def _maybe_dtoh_and_synchronize(self, _point: str, tokens_per_expert: Any = None) -> Any:
        return tokens_per_expert

    def dispatch_postprocess(
        self, tokens: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return tokens, self.tokens_per_expert, probs

    def combine_preprocess(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states


def keep_token_counts_on_device(dispatcher: Any) -> None:
    """Stop Megatron from copying the experts' token counts to the host, where nothing needs them.

    The experts must read the counts on the device. An all-to-all between ranks needs the host's.
    """
    if dispatcher.ep_size == dispatcher.tp_size == 1:
        dispatcher.__class__ = _SingleRankDispatcher


def allow_expert_biases(experts: Any) -> None:
    """Let Megatron's experts have biases under tensor parallel.

    It adds a bias in place to a view that autograd forbids to change, so it is given a copy.
    """
    for expert in experts.local_experts:
        expert.linear_fc2.bias.sequence_parallel = False  # or its gradient is summed over TP twice
        expert.linear_fc2.register_forward_hook(
            lambda _, __, result: (result[0].clone(), result[1])
        )
