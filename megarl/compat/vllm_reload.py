"""Repairs what vLLM's `reload_weights` leaves stale, such as a CPU's packed copies of weights."""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


def forget_expert_kernels(model: Any) -> None:
    """Drop vLLM's MoE kernels before a weight reload, so that it repacks the experts' weights."""
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            module.quant_method.moe_kernel = None


def repack_tied_head(model: Any) -> None:
    """Repack vLLM's CPU copy of a tied LM head, which a weight reload leaves stale."""
    for name, head in model.named_modules(remove_duplicate=False):
        if isinstance(head, ParallelLMHead) or name.endswith("lm_head"):
            head.quant_method.process_weights_after_loading(head)


def add_head_bias(model: Any) -> None:
    """Give vLLM's transformers backend its LM head's bias, which a reload would add and drop."""
    for head in model.modules():
        if isinstance(head, ParallelLMHead) and head.bias is None:
            with head.weight.device:
                head._register_bias()


def forget_encoded_images(engine: Any) -> None:
    """Tell vLLM's scheduler that a weight reload has dropped the cached image features."""
    engine.engine_core.engine_core.scheduler.reset_encoder_cache()


def copy_sinks(model: Any, sinks: list[Any]) -> None:
    """Write each layer's attention sinks into vLLM's gpt-oss, since a weight reload loses them."""
    tp = get_tp_group()
    for layer, whole in zip(model.model.layers, sinks, strict=True):
        layer.attn.sinks.data.copy_(whole.chunk(tp.world_size)[tp.rank_in_group])
