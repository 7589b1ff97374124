"""Runs vLLM inside this process as the inference engine, stepped by megarl's own loop."""

import gc
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from megarl.compat import vllm_cache, vllm_engine, vllm_models, vllm_routes
from megarl.distributed import device
from megarl.models import traces
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.models.storage import NamedTensors
from megarl.rollout import engine_model
from megarl.rollout.engine_images import ImagePrompts
from megarl.rollout.kv_cache import CacheSize, CacheUse
from megarl.rollout.replica import Delta, Request
from megarl.rollout.weight_loader import load_weights
from megarl.utils.errors import UserError

_PLACEHOLDER = 0.01  # a weight with which any model stays finite


def sampling_params(request: Request, with_log_probs: bool, stream: bool) -> SamplingParams:
    """Translate a request into vLLM's sampling parameters.

    With `stream`, vLLM delivers each token as it is sampled, and else all at the end.
    """
    return SamplingParams(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_k=request.top_k,
        top_p=request.top_p,
        seed=request.seed,
        stop_token_ids=list(request.stop_ids),
        ignore_eos=True,  # `stop_ids` is the whole list
        logprobs=0 if with_log_probs else None,  # of the sampled token alone
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY,
    )


def prompt_of(request: Request, images: ImagePrompts | None = None) -> Any:
    """Build a vLLM prompt, with a cache salt so that it reuses no KV cache of older weights."""
    if request.images:
        assert images
        return images.prompt(request, str(request.cache_version))
    return tokens_input(request.tokens, cache_salt=str(request.cache_version))


class VllmEngine:
    """Runs one rank of a vLLM engine. All ranks build theirs together; neighbours form a replica.

    Args:
        arguments: those of `vllm.LLM`.
        with_log_probs: whether each sampled token comes with its log-prob.
        from_files: reads the model's weights. Otherwise they are random until `load_weights`.

    Attributes:
        cache_size: the capacity and layout of its KV cache.
        cache_use: counts its work, until somebody takes the counts.
    """

    def __init__(
        self, spec: ModelSpec, arguments: dict[str, Any], with_log_probs: bool, from_files: bool
    ) -> None:
        self.spec = spec
        self.with_log_probs = with_log_probs
        self._uses_sleep_allocator = bool(arguments.get("enable_sleep_mode"))
        reads_files = from_files and engine_model.is_as_published(spec)
        arguments = arguments | {"load_format": "safetensors" if reads_files else "dummy"}
        architecture = engine_model.architecture(spec)
        self.images = ImagePrompts(spec.tower, arguments["dtype"]) if spec.tower else None
        try:
            with vllm_models.prepared(architecture), engine_model.config_folder(spec) as folder:
                self.llm = vllm_engine.start(arguments | {"model": folder}, device.is_gpu())
        except (ValueError, NotImplementedError, torch.OutOfMemoryError) as error:  # or no kernel
            raise UserError(
                f"vLLM cannot start: {error}\nIts memory follows rollout.kv_cache_gb, "
                "rollout.sleep and actor.offload, and its other arguments rollout.engine_kwargs."
            ) from error
        self.vllm = self.llm.llm_engine
        self.cache_size = CacheSize(**vllm_cache.layout(self.vllm))
        self.cache_use = CacheUse()
        vllm_cache.watch(self.vllm, self.cache_use.record)
        self._fixed = list(WeightReader(spec).fixed()) if spec.fixed_shapes() else []
        if from_files and not reads_files:
            reader = WeightReader(spec)
            self.load_weights((name, reader.read(name)) for name in spec.tensor_shapes())
        if spec.has_experts and not device.is_gpu():
            self.vllm.apply_model(vllm_models.mend_cpu_routers)
        if spec.experts:
            vllm_routes.expect_only_on_first_rank(self.vllm)
            if not device.is_gpu():
                vllm_routes.record_on_cpu(self.vllm)

    @property
    def busy(self) -> bool:
        """Say whether the engine has any unfinished request."""
        return bool(self.vllm.has_unfinished_requests())

    def add(self, request: Request) -> None:
        """Add a generation request to vLLM's queue."""
        params = sampling_params(request, self.with_log_probs, stream=True)
        self.vllm.add_request(request.id, prompt_of(request, self.images), params)

    def keep_free(self, share: float) -> None:
        """Have vLLM start or resume a request only if this share of its KV cache stays free."""
        vllm_cache.set_watermark(self.vllm, share)

    def step(self) -> list[Delta]:
        """Decode one batch, and return each request's new tokens.

        With asynchronous scheduling they are those of the batch before.
        """
        # The loop runs for each request in each step. `Delta(...)` would double its time, and
        # indexing vLLM's flat log-probs would build a dict for each token.
        make = tuple.__new__
        with_log_probs = self.with_log_probs
        deltas = []
        for output in self.vllm.step():
            new = output.outputs[0]
            tokens = new.token_ids
            finish = new.finish_reason
            if finish and finish not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with the reason {finish!r}")
            logprobs = new.logprobs.logprobs if with_log_probs else [0.0] * len(tokens)
            cached = output.num_cached_tokens or 0
            routes = self._of_expert_layers(new.routed_experts) if finish else None
            deltas.append(
                make(Delta, (output.request_id, tokens, logprobs, finish, cached, routes))
            )
        return deltas

    def routes(self, request_id: str) -> np.ndarray | None:
        """Return the experts chosen for an unfinished request's tokens so far, if recorded."""
        return self._of_expert_layers(vllm_routes.so_far(self.vllm, request_id))

    def _of_expert_layers(self, routes: np.ndarray | None) -> np.ndarray | None:
        if routes is not None and routes.shape[1] == self.spec.layers:  # dense ones among them
            return routes[:, self.spec.expert_layers].astype(np.int16)
        return routes

    def drain(self) -> list[Delta]:
        """Return the tokens of vLLM's batch in flight, if any, without launching another batch.

        Afterwards every token of the present weights is out. Unfinished requests stay in the
        engine with their KV cache, and go on at the next `step`.
        """
        deltas: list[Delta] = []
        if vllm_engine.has_batch_in_flight(self.vllm):
            self.vllm.sleep(level=0, mode="keep")  # only pauses the scheduler
            while vllm_engine.has_batch_in_flight(self.vllm):
                deltas += self.step()
            self.vllm.wake_up(["scheduling"])
        return deltas

    def _require_drained(self, action: str) -> None:
        if self.drain():
            raise RuntimeError(f"tokens were still in flight at {action}: call drain() before it")

    def abort(self, ids: Sequence[str]) -> None:
        """Abort unfinished vLLM requests, at a time when no batch is in flight."""
        self._require_drained("an abort")
        # Given several, vLLM frees their blocks in the order of a set, which differs between TP
        # ranks. They would then evict different prefixes, run different batches, and hang.
        for request_id in ids:
            self.cancel(request_id)

    def cancel(self, request_id: str) -> None:
        """Abort one vLLM request at any time. Any token of it in flight is never delivered."""
        self.vllm.abort_request([request_id])

    def abort_all(self) -> None:
        """Abort every unfinished request, and drop any tokens of them that are in flight."""
        self.drain()
        self.abort(sorted(self.vllm.output_processor.external_req_ids))

    def clear_cache(self) -> None:
        """Empty vLLM's prefix cache. The engine must have no unfinished request."""
        if not self.vllm.reset_prefix_cache():
            raise RuntimeError("vLLM still holds KV blocks although no request is left")

    def load_weights(self, tensors: NamedTensors) -> None:
        """Replace vLLM's weights by a stream of unsharded Hugging Face tensors."""
        self._require_drained("a weight update")
        load_weights(self.vllm, self.spec, itertools.chain(tensors, self._fixed))

    def recording(self) -> AbstractContextManager[traces.Trace]:
        """Record each layer's hidden states, for comparing them with transformers'."""
        ((embedding, decoder),) = self.vllm.apply_model(vllm_models.text_decoder)
        modules = traces.places(embedding, traces.decoder_layers(decoder))
        return traces.recording(modules, vllm_models.hidden_states)

    def load_placeholders(self) -> None:
        """Load placeholder weights to rehearse on, as if they were an earlier policy's.

        Whatever vLLM computes from weights only once is then far off, where the self-proof sees it.
        After a real update it would be off by too little to see, and more with every step.
        """
        dtype = self.vllm.model_config.dtype
        self.load_weights(
            (name, torch.full(shape, _PLACEHOLDER, dtype=dtype, device=device.current()))
            for name, shape in self.spec.tensor_shapes().items()
        )

    def rehearse(self) -> None:
        """Sample two tokens, so that each kernel of the model has run once."""
        self.add(Request("rehearsal", [0], 2, 1.0, (), 0, cache_version=0))
        while self.busy:
            self.step()
        self.clear_cache()

    def sleep(self) -> None:
        """Put vLLM to sleep: discard its weights and KV cache to free their GPU memory."""
        self._require_drained("sleep")
        self.vllm.sleep(level=2)

    def wake(self, part: str) -> None:
        """Take back the GPU memory of a sleeping engine's "weights" or of its "kv_cache"."""
        self.vllm.wake_up([part])

    def close(self) -> None:
        """Shut vLLM down, awake or asleep, and free its memory and process groups."""
        if self.vllm is None:
            return
        vllm_engine.shut_down(self.vllm, self._uses_sleep_allocator)
        self.llm = None
        self.vllm = None
        gc.collect()
        device.release_cached_memory()
