"""Chooses the arguments that vLLM is started with, for the model, the device and the load."""

import math
from typing import Any

import torch

from megarl.config import RolloutConfig
from megarl.distributed import device
from megarl.models.spec import ModelSpec
from megarl.models.towers import Tower
from megarl.rollout import engine_kwargs
from megarl.rollout.memory import LARGEST_SHARE, EngineSizes, GpuShare

# Bounds on a GPU's decode batch. The lower is vLLM's smallest default, and leaves room for
# requests that the config does not foresee. The upper bounds the memory of the logits.
_MIN_SEQUENCES = 256
MAX_SEQUENCES = 2048


def engine_arguments(
    spec: ModelSpec,
    config: RolloutConfig,
    dtype: torch.dtype,
    max_length: int,
    requests: int,
    sleeps: bool = False,
    share: GpuShare | None = None,
    replicas: int = 1,
    replays_routes: bool = False,
) -> dict[str, Any]:
    """Return the keyword arguments with which one replica's `vllm.LLM` is started.

    Args:
        max_length: the most tokens of a request, with its prompt.
        requests: how many are in flight at once, over all `replicas`.
        sleeps: whether the engine gives up the GPU while the trainer works.
        share: how much of a GPU the engine may fill, if a trainer needs the rest.
        replays_routes: whether the trainer needs the experts that the engine chose.
    """
    engine_kwargs.check_engine_kwargs(config)
    dtype = spec.family.engine_dtype or dtype
    sizes = EngineSizes(spec, config, dtype)
    cache_bytes = sizes.fixed_cache(max_length, requests)
    arguments = {
        "model": str(spec.folder),
        "dtype": dtype,
        "max_model_len": max_length,
        "tensor_parallel_size": config.tensor_parallel,
        "distributed_executor_backend": "external_launcher",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the model's own would bring top-k, top-p and penalties
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "kv_cache_memory_bytes": cache_bytes,
    }
    if max_length > spec.default_context:  # vLLM does not apply YaRN's factor to its limit
        longer = {"max_position_embeddings": spec.context}
        arguments["hf_overrides"] = {"text_config": longer} if spec.tower else longer
    if spec.tower:
        arguments |= _tower_arguments(spec.tower)
    if device.is_gpu():
        # A group's requests all go to one replica.
        per_replica = max(math.ceil(requests / replicas / n) * n for n in (config.n, config.val_n))
        share = share or GpuShare(LARGEST_SHARE, device.describe()[1] * device.GIB)
        fraction = config.engine_kwargs.get("gpu_memory_utilization", share.fraction)
        cache = cache_bytes or sizes.cache_in(share._replace(fraction=fraction))
        # vLLM refuses to start unless each sequence of a full batch has room for its state.
        most = int(cache // sizes.per_state) if sizes.per_state else MAX_SEQUENCES
        sequences = min(max(per_replica, _MIN_SEQUENCES), MAX_SEQUENCES, max(most, 1))
        arguments |= _gpu_arguments(spec, config, max_length, sequences)
        arguments["enable_sleep_mode"] = sleeps
        # With a cache of a given size, vLLM uses the share only to refuse a GPU with less free.
        arguments["gpu_memory_utilization"] = 0.01 if cache_bytes else fraction
        if replays_routes:
            arguments["enable_return_routed_experts"] = True
    else:
        arguments |= _cpu_arguments(config, max_length)
    for mixer in spec.mixers:
        arguments = engine_kwargs.merged(arguments, mixer.engine_arguments(device.is_gpu()))
    return engine_kwargs.apply(config.engine_kwargs, arguments)


def _tower_arguments(tower: Tower) -> dict[str, Any]:
    return {
        "skip_tokenizer_init": False,
        "mm_processor_kwargs": tower.processor_settings,  # which size vLLM's encoder cache
        "mm_processor_cache_gb": 0,
        "mm_device_do_normalize": False,  # its scale would be one more weight, and never loaded
        "limit_mm_per_prompt": {"video": 0},
        "skip_mm_profiling": not device.is_gpu(),
    }


def _cpu_arguments(config: RolloutConfig, max_length: int) -> dict[str, Any]:
    sequences = config.engine_kwargs.get("max_num_seqs", 0)
    return {
        "enforce_eager": True,
        "async_scheduling": False,
        # After a partial prefill vLLM rewinds the request's generator, which only CUDA's can do.
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": max(max_length, sequences, 2048),
        "block_size": 32,  # with the default of 128, short prompts share no prefix
    }


def _gpu_arguments(
    spec: ModelSpec, config: RolloutConfig, max_length: int, sequences: int
) -> dict[str, Any]:
    """Return vLLM's batch limits and kernels for a replica on GPUs, with a batch of `sequences`.

    Each limit follows those that the user has set in `rollout.engine_kwargs`.
    """
    given = config.engine_kwargs
    sequences = min(sequences, given.get("max_num_batched_tokens", sequences))
    sequences = given.get("max_num_seqs") or sequences
    # A full decode batch leaves most of a step's tokens to prefill.
    tokens = min(max(8 * sequences, 8192), sequences * max_length)
    if given.get("enable_chunked_prefill") is False:
        tokens = max(tokens, max_length)
    # The fused kernel is FlashInfer's, which compiles it with nvcc at the first all-reduce.
    compilation: dict[str, Any] = {"pass_config": {"fuse_allreduce_rms": False}}
    if config.cuda_graphs is not False and not engine_kwargs.graph_size_keys(given):
        compilation["cudagraph_capture_sizes"] = _graph_sizes(sequences)
    arguments = {
        "enforce_eager": config.cuda_graphs is False,
        "async_scheduling": True,  # the next batch runs during our host work; see `drain`
        "max_num_seqs": sequences,
        "max_num_batched_tokens": tokens,
        "compilation_config": compilation,
    }
    if spec.has_experts:  # vLLM's choice up to Hopper. After it, FlashInfer's would need nvcc too.
        arguments["kernel_config"] = {"moe_backend": "triton"}
    return arguments


def _graph_sizes(sequences: int) -> list[int]:
    """Return the batch sizes that get a CUDA graph: vLLM's defaults up to 512, then larger ones."""
    sizes = {1, 2, 4, *range(8, 256, 8), *range(256, 513, 16), *range(512, sequences, 64)}
    return sorted(sizes | {sequences})
