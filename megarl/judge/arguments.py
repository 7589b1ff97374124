"""Chooses the arguments and the environment variables with which vLLM serves a judge."""

import os
import sys
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.distributed import device
from megarl.judge.model import JudgeModel
from megarl.models.tokenizer import load_tokenizer
from megarl.utils.errors import UserError

_MOST_SEQUENCES = 128  # the calls that the default reward workers await at once
# A judge is no rank of the job, and no server that the user has set vLLM up for.
_NOT_INHERITED = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_", "MASTER_", "TORCHELASTIC_", "GLOO_SOCKET_", "NCCL_SOCKET_", "NCCL_COMM_ID"),
    *("VLLM_API_KEY", "VLLM_SERVER_DEV_MODE", "VLLM_DP_", "VLLM_PORT", "VLLM_CPU_KVCACHE_SPACE"),
)


def engine_arguments(model: JudgeModel, config: Config, sleeps: bool) -> dict[str, Any]:
    """Return the fields of `vllm.AsyncEngineArgs` for one engine replica's judge.

    Args:
        sleeps: whether it gives up the GPU while the trainer works.
    """
    engine_ranks = config.rollout.tensor_parallel
    size = model.tensor_parallel(engine_ranks)
    memory = model.memory(engine_ranks, device.describe()[1] * device.GIB)
    arguments = {
        "model": str(model.folder),
        "served_model_name": [model.name],
        "tensor_parallel_size": size,
        "distributed_executor_backend": "mp" if size > 1 else "uni",
        "kv_cache_memory_bytes": int(memory.cache),
        "max_model_len": -1,  # the model's context, or as much of it as the cache holds
        "max_num_seqs": _MOST_SEQUENCES,
        "generation_config": "vllm",  # OpenAI's defaults; the model's own would add penalties
        "language_model_only": True,
        "seed": config.trainer.seed % 2**32,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if not device.is_gpu():
        return arguments | {
            "dtype": str(device.dtype(config.model.dtype)).removeprefix("torch."),
            "enforce_eager": True,
            "enable_chunked_prefill": False,  # it crashes on a request with a seed
            "block_size": 32,
        }
    arguments |= {
        "enable_sleep_mode": sleeps,
        "enforce_eager": config.rollout.cuda_graphs is False,
        "max_num_batched_tokens": 8192,
        # With a cache of a given size, vLLM uses the share only to refuse a GPU with less free.
        "gpu_memory_utilization": 0.01,
        # As for the policy's engine, FlashInfer's kernels would be compiled at run time.
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        "gdn_prefill_backend": "triton",
    }
    if not model.is_quantized:  # quantized experts have kernels of their own
        arguments["kernel_config"] = {"moe_backend": "triton"}
    return arguments


def environment(local_ranks: range) -> dict[str, str]:
    """Return the environment variables of a judge on the devices of the given ranks."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    cache = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser().absolute()
    own = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "VLLM_CACHE_ROOT": str(cache / "judge"),  # the policy's engine compiles into the parent
        "VLLM_CONFIGURE_LOGGING": "1",  # its log is a file of its own, so it may say more
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_SKIP_MODEL_NAME_VALIDATION": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it would be compiled for the first unseeded request
        # Even a process group of one rank listens, by default on the host's own address.
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_WAIT_POLICY": "PASSIVE",  # the rank decodes on the same cores
    }
    return inherited | own | device.subprocess_environment(local_ranks)


def control_tokens(model: JudgeModel) -> list[str]:
    """Return the tokens that give a judge's chat its structure, and refuse a model without one."""
    try:
        tokenizer = load_tokenizer(model.folder, has_processor=True)
    except UserError as error:
        raise UserError(f"{model.key}: {str(error).removeprefix('model.path: ')}") from None
    if not tokenizer.chat_template:
        raise UserError(
            f"{model.key}: {model.name} has no chat template, so it cannot be sent messages. Name "
            "an instruction-tuned model."
        )
    template = str(tokenizer.chat_template)
    tokens = []
    for token in tokenizer.added_tokens_decoder.values():
        # DeepSeek's marks of the roles are added tokens, but no special ones.
        is_mark = token.content.startswith(("<", "[")) and token.content in template
        if len(token.content) > 1 and (token.special or is_mark):
            tokens.append(token.content)
    return tokens
