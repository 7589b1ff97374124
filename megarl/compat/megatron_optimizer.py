"""Sets the attributes that Megatron's optimizer expects from setup code that megarl skips."""

from typing import Any

from megatron.core.optimizer import OptimizerConfig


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


class ConfigWithoutMasters(OptimizerConfig):
    """Makes Megatron's distributed optimizer leave the float32 master weights to its caller.

    It then lists the slices of the weights themselves, with their gradients as `decoupled_grad`.
    Megatron's own switch for this also demands Transformer Engine's Adam or its own CPU Adam.
    """

    @property
    def use_precision_aware_optimizer_no_fp8_or_ds_fp8(self) -> bool:
        return True

    @use_precision_aware_optimizer_no_fp8_or_ds_fp8.setter
    def use_precision_aware_optimizer_no_fp8_or_ds_fp8(self, _value: bool) -> None:
        """Drop the value that Megatron 0.16 works out for itself."""
