"""Repairs around vLLM's `reload_weights` on a CPU, whose kernels read packed copies of weights."""

from typing import Any


def forget_expert_kernels(model: Any) -> None:
    """Call before a reload. vLLM packs the experts' weights only when it builds their kernel."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel = None


def repack_tied_head(model: Any) -> None:
    """Call after a reload, which leaves the packed copy of a tied LM head stale."""
    model.lm_head.quant_method.process_weights_after_loading(model.lm_head)
