"""Sets what Megatron's optimizer expects from its initialisation and scheduler, which we skip."""

from typing import Any


def mark(parameter: Any, is_tp_shard: bool, is_expert: bool) -> None:
    """Tell the optimizer how a loaded weight is spread over the ranks."""
    # Megatron sets this only when it initialises a weight itself. Without it, the gradient norm
    # would take TP shards for replicas and count only one rank's.
    parameter.tensor_model_parallel = is_tp_shard
    # False reduces over the experts' DP group. It spans TP, whose ranks see other tokens.
    parameter.allreduce = not is_expert


def finish_groups(groups: list[dict[str, Any]], weight_decay: float) -> None:
    """Spare norms and biases from decay, as Megatron's scheduler would, and fuse AdamW."""
    for group in groups:
        group["weight_decay"] = weight_decay * group["wd_mult"]
        if "fused" in group:  # torch's AdamW; Apex's and Transformer Engine's always are
            group["fused"] = True
