"""vLLM inside this process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_model_parallel, get_tp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from megarl.config import RolloutConfig
from megarl.distributed import device
from megarl.models import traces
from megarl.models.files import NamedTensors
from megarl.models.spec import ModelSpec
from megarl.rollout.replica import Delta, Request
from megarl.rollout.weight_loader import load_weights
from megarl.utils.errors import UserError

_SPARE_TOKENS = 64  # for each request's partly filled last block

# On AVX-512 vLLM's TP ranks would meet in shared memory, under one name for all jobs that a killed
# job leaves taken. This sends them over gloo, as on other CPUs.
CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def engine_arguments(
    spec: ModelSpec,
    config: RolloutConfig,
    dtype: torch.dtype,
    max_length: int,
    requests: int,
    sleeps: bool = False,
    offloads: bool = False,
) -> dict[str, Any]:
    kv_width = max(spec.kv_width // config.tensor_parallel, spec.head_dim)
    token_bytes = 2 * spec.layers * kv_width * dtype.itemsize
    request_bytes = token_bytes * (max_length + _SPARE_TOKENS)
    cache_bytes = None if config.kv_cache_gb is None else int(config.kv_cache_gb * device.GIB)
    if cache_bytes is not None and cache_bytes < request_bytes:
        raise UserError(
            f"rollout.kv_cache_gb={config.kv_cache_gb:g} cannot hold one sequence of {max_length} "
            f"tokens, which takes {request_bytes / device.GIB:.2g}"
        )
    cache_bytes = cache_bytes or device.default_cache_bytes(request_bytes, requests)
    return {
        "model": str(spec.folder),
        "dtype": dtype,
        "max_model_len": max_length,
        "tensor_parallel_size": config.tensor_parallel,
        "distributed_executor_backend": "external_launcher",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the model's own would bring top-k, top-p and penalties
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "enable_prefix_caching": True,
        "async_scheduling": False,  # it can deliver a token of the old weights after an update
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "kv_cache_memory_bytes": cache_bytes,
        **device.engine_options(sleeps, offloads, config.cuda_graphs, max_length),
    }


def sampling_params(request: Request, with_log_probs: bool, stream: bool) -> SamplingParams:
    return SamplingParams(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        seed=request.seed,
        stop_token_ids=list(request.stop_ids),
        ignore_eos=True,  # `stop_ids` is the whole list
        logprobs=0 if with_log_probs else None,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY,
    )


def prompt_of(request: Request) -> Any:
    return tokens_input(request.tokens, cache_salt=str(request.cache_version))


class VllmEngine:
    """All ranks build their engines together; consecutive ranks form a replica."""

    def __init__(
        self, spec: ModelSpec, arguments: dict[str, Any], with_log_probs: bool, from_files: bool
    ) -> None:
        self.spec, self.with_log_probs = spec, with_log_probs
        load_format = "safetensors" if from_files else "dummy"
        self.llm = LLM(**arguments, load_format=load_format)
        self.vllm = self.llm.llm_engine
        # When it is garbage-collected it would destroy every process group, ours included.
        self.vllm.engine_core._finalizer.detach()
        self.replica_ranks: list[int] = get_tp_group().ranks

    @property
    def busy(self) -> bool:
        return bool(self.vllm.has_unfinished_requests())

    def add(self, request: Request) -> None:
        params = sampling_params(request, self.with_log_probs, stream=True)
        self.vllm.add_request(request.id, prompt_of(request), params)

    def step(self) -> list[Delta]:
        return [self._delta(output) for output in self.vllm.step()]

    def _delta(self, output: Any) -> Delta:
        (new,) = output.outputs
        if new.finish_reason not in (None, "stop", "length"):
            raise RuntimeError(f"vLLM ended a request with the reason {new.finish_reason!r}")
        tokens = list(new.token_ids)
        logprobs = [0.0] * len(tokens)
        if self.with_log_probs:
            logprobs = [new.logprobs[i][token].logprob for i, token in enumerate(tokens)]
        cached = output.num_cached_tokens or 0
        return Delta(output.request_id, tokens, logprobs, new.finish_reason, cached)

    def abort(self, ids: Sequence[str]) -> None:
        self.vllm.abort_request(list(ids))

    def clear_cache(self) -> None:
        if not self.vllm.reset_prefix_cache():
            raise RuntimeError("vLLM still holds KV blocks although no request is left")

    def load_weights(self, tensors: NamedTensors) -> None:
        load_weights(self.vllm, self.spec, tensors)

    def recording(self) -> AbstractContextManager[traces.Trace]:
        def hidden(output: Any) -> Any:  # a layer leaves its residual for the next one to add
            return output[0].float() + output[1] if isinstance(output, tuple) else output

        (body,) = self.vllm.apply_model(lambda model: model.model)
        return traces.recording(traces.places(body.embed_tokens, body.layers), hidden)

    def close(self) -> None:
        """Give up the engine's process groups, so that this process can start another engine."""
        destroy_model_parallel()

    def sleep(self) -> None:
        self.vllm.sleep(level=2)

    def wake(self, part: str) -> None:
        self.vllm.wake_up([part])
