"""Patches Megatron's mixture-of-experts layer."""

import functools
from typing import Any

from megatron.core.transformer.moe import moe_utils


def define_router_gemm() -> None:
    """Define a name that Megatron 0.16's router reads, but has only with Transformer Engine."""
    vars(moe_utils).setdefault("te_general_gemm", None)


def submodules_of(moe_spec: Any) -> Any:
    """Return the parts of a `MoELayer`'s spec, which is a partial function in Megatron 0.21."""
    is_partial = isinstance(moe_spec, functools.partial)
    return moe_spec.keywords["submodules"] if is_partial else moe_spec.submodules


def allow_expert_biases(experts: Any) -> None:
    """Let Megatron's experts have biases under tensor parallel.

    It adds a bias in place to a view that autograd forbids to change, so it is given a copy.
    """
    for expert in experts.local_experts:
        expert.linear_fc2.bias.sequence_parallel = False  # or its gradient is summed over TP twice
        expert.linear_fc2.register_forward_hook(
            lambda _, __, result: (result[0].clone(), result[1])
        )
