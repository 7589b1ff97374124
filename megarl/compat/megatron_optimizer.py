"""Sets the attributes that Megatron's optimizer expects from setup code that megarl skips."""

from typing import Any


def mark(parameter: Any, is_tp_shard: bool, is_expert: bool) -> None:
    """Mark a parameter as a tensor-parallel shard or an expert's, for Megatron's optimizer."""
    # Megatron sets this only when it initialises a weight itself. Without it, the gradient norm
    # would take TP shards for replicas and count only one rank's.
    parameter.tensor_model_parallel = is_tp_shard
    # False reduces over the experts' DP group. It spans TP, whose ranks see other tokens.
    parameter.allreduce = not is_expert


def finish_groups(groups: list[dict[str, Any]], weight_decay: float) -> None:
    """Exempt norms and biases from weight decay, as Megatron's scheduler would, and fuse AdamW."""
    for group in groups:
        group["weight_decay"] = weight_decay * group["wd_mult"]
        if "fused" in group:  # torch's AdamW; Apex's and Transformer Engine's always are
            group["fused"] = True
