"""Checks the arguments that a user gives vLLM in `rollout.engine_kwargs`, and merges them in."""

import copy
import dataclasses
import difflib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from megarl.config import RolloutConfig
from megarl.distributed import device
from megarl.utils.errors import UserError

_KEY = "rollout.engine_kwargs"

# Arguments that a key of megarl's decides. In both tables a name may be a glob pattern.
_OWN_KEYS = {
    "model.path": "model model_weights hf_config_path hf_overrides tokenizer* *revision",
    "model.dtype": "dtype",
    "model.lora.rank": "*lora*",
    "model.vision": "mm_processor_kwargs mm_device_do_normalize language_model_only",
    "rollout.max_total_length": "max_model_len",
    "rollout.tensor_parallel": "tensor_parallel_size",
    "rollout.kv_cache_gb": "kv_cache_memory_bytes num_gpu_blocks_override",
    "rollout.cuda_graphs": "enforce_eager",
    "rollout.sleep": "enable_sleep_mode enable_cumem_allocator",
    "rollout.temperature": "generation_config override_generation_config",
    "trainer.seed": "seed",
    "trainer.timeout_s": "*distributed_timeout_seconds",
}
# Arguments that would break something that megarl relies on.
_INVARIANTS = {
    "importance sampling needs the log-probs of the trainer's own softmax": (
        "logprobs_mode logits_processors watermark_config disable_sliding_window"
    ),
    "the engine runs inside each torchrun process, parallel only over rollout.tensor_parallel": (
        "distributed_executor_backend worker_cls data_parallel_* pipeline_parallel_size "
        "*context_parallel_size enable_expert_parallel *elastic_ep* *eplb* enable_dbo ubatch_size "
        "master_* nnodes node_rank device_ids ray_* *fault_tolerance*"
    ),
    "the ranks of an engine must schedule alike, by the order of the requests alone": (
        "scheduling_policy scheduler_cls kv_transfer_config ec_transfer_config kv_offloading_*"
    ),
    "each token must be delivered as it is sampled, to get the right policy version": (
        "stream_interval diffusion_config"
    ),
    "the weight sync would not update a draft model": "speculative_config spec_*",
    "the weight sync writes the trainer's unquantized tensors into vLLM's own model": (
        "load_format model_loader_extra_config weight_transfer_config *quantization* "
        "kv_cache_dtype* model_impl model_class_overrides runner convert cpu_offload_* offload_*"
    ),
    "megarl tokenizes, and sends the engine token ids": "skip_tokenizer_init",
}
_GRAPH_SIZES = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")


def check_engine_kwargs(config: RolloutConfig) -> None:
    """Refuse an engine argument that vLLM lacks, that megarl must control, or that does nothing.

    It needs no model. The values are checked by `apply`, beside megarl's own arguments.
    """
    given = config.engine_kwargs
    if not given:
        return
    from vllm import EngineArgs  # takes seconds

    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {close[0]}?" if close else "See the fields of vllm.EngineArgs."
            raise UserError(f"{_KEY}.{name}: vLLM has no such argument. {advice}")
        key = _look_up(name, _OWN_KEYS)
        if key:
            raise UserError(f"{_KEY}.{name} is set by megarl. Use {key} instead.")
        reason = _look_up(name, _INVARIANTS)
        if reason:
            raise UserError(f"{_KEY}.{name} cannot be set, because {reason}. Remove it.")
        if value is None:
            raise UserError(f"{_KEY}.{name} has no value. Give it one, or remove it.")
        is_count = type(value) is int and value > 0
        if name in ("max_num_seqs", "max_num_batched_tokens") and not is_count:
            raise UserError(f"{_KEY}.{name} must be a whole number above 0, not {value!r}")
        if name.endswith("_config") and not isinstance(value, Mapping):
            raise UserError(f"{_KEY}.{name} is a section. Set {_KEY}.{name}.NAME=VALUE.")
    _check_effect(config)


def _look_up(name: str, table: Mapping[str, str]) -> str | None:
    """Return the first key of `table` that has a glob pattern which matches `name`, or None."""
    for key, patterns in table.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return key
    return None


def _check_effect(config: RolloutConfig) -> None:
    given = config.engine_kwargs
    is_gpu = device.is_gpu()
    if "gpu_memory_utilization" in given and (config.kv_cache_gb or not is_gpu):
        raise UserError(
            f"{_KEY}.gpu_memory_utilization has no effect on a CPU or beside rollout.kv_cache_gb. "
            "Remove it, and size the KV cache with rollout.kv_cache_gb."
        )
    for name in ("async_scheduling", "enable_chunked_prefill"):
        if given.get(name) and not is_gpu:
            raise UserError(f"{_KEY}.{name}={given[name]} needs a GPU. Remove it.")
    keys = graph_size_keys(given)
    if keys and (config.cuda_graphs is False or not is_gpu):
        raise UserError(f"{_KEY}.{keys[0]} needs a GPU and rollout.cuda_graphs. Remove it.")


def graph_size_keys(given: Mapping[str, Any]) -> list[str]:
    """Return those of the user's engine arguments that choose the sizes of the CUDA graphs."""
    nested = given.get("compilation_config", {})
    return [name for name in _GRAPH_SIZES if name in given] + [
        f"compilation_config.{name}" for name in _GRAPH_SIZES if name in nested
    ]


def apply(given: Mapping[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Override megarl's engine arguments by the user's. vLLM checks them, but loads no model."""
    if not given:
        return ours
    from vllm import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    arguments = merged(ours, given)
    try:
        # Unlike `LLM`, this refuses an unknown name inside a section.
        parsed = EngineArgs(**copy.deepcopy(arguments))
        has_device = current_platform.is_cuda() if device.is_gpu() else current_platform.is_cpu()
        if has_device:  # which a login node may lack
            parsed.create_engine_config(UsageContext.LLM_CLASS)
    except Exception as error:  # vLLM raises many kinds for a wrong value
        settings = " ".join(f"{_KEY}.{name}={value}" for name, value in given.items())
        raise UserError(f"vLLM refuses {settings}. Change or remove: {error}") from None
    return arguments


def merged(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Override some arguments by others. Sections that both have are merged in the same way."""
    result = dict(ours)
    for name, value in theirs.items():
        are_sections = isinstance(value, Mapping) and isinstance(ours.get(name), Mapping)
        result[name] = merged(ours[name], value) if are_sections else value
    return result
