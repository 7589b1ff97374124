"""Reads the experts that vLLM chose for a request's tokens, [tokens, layers, chosen].

On a GPU vLLM records them itself, under `enable_return_routed_experts`. Its CPU runner does not, so
`record_on_cpu` writes the same records.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_tp_group
from vllm.v1.kv_cache_interface import FullAttentionSpec


def so_far(engine: Any, request_id: str) -> np.ndarray | None:
    """Return the MoE experts that vLLM has chosen so far for an unfinished request's tokens."""
    processor = engine.output_processor
    (internal,) = processor.external_req_ids[request_id]
    chunks = processor.request_states[internal].routed_experts_chunks
    return np.concatenate(chunks) if chunks else None


def expect_only_on_first_rank(engine: Any) -> None:
    """Stop vLLM's schedulers on all but a replica's first rank from asking for routed experts.

    On a GPU only the first tensor-parallel rank's worker reports them. vLLM assumes one scheduler,
    but under `external_launcher` each rank has its own, which would fail at the first token.
    """
    if not get_tp_group().is_first_rank:
        engine.engine_core.engine_core.scheduler.aux_output_connector = None


def record_on_cpu(engine: Any) -> None:
    """Make vLLM's CPU runner record each token's experts, as its GPU runner can."""
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    modules = runner.get_model().modules()
    routers = [m.router for m in modules if hasattr(getattr(m, "router", None), "set_capture_fn")]
    recorder = _Recorder(engine.output_processor.request_states, runner, len(routers))
    for layer, router in enumerate(routers):
        router.set_capture_fn(partial(recorder.capture, layer))


class _Recorder:
    """Stores each token's experts by its slot in the KV cache, so a cached prefix has them too."""

    def __init__(self, states: dict[str, Any], runner: Any, layers: int) -> None:
        self._states = states
        self._runner = runner
        self._chosen: list[Any] = [None] * layers
        self._by_block: dict[int, np.ndarray] = {}  # each [block size, layers, chosen]
        # A window's blocks are freed as it moves on.
        specs = [group.kv_cache_spec for group in runner.kv_cache_config.kv_cache_groups]
        self._group = max(range(len(specs)), key=lambda i: isinstance(specs[i], FullAttentionSpec))

    def capture(self, layer: int, chosen: torch.Tensor) -> None:
        self._chosen[layer] = chosen.numpy().astype(np.int16)
        if layer == len(self._chosen) - 1:
            self._store(np.stack(self._chosen, axis=1))

    def _store(self, routes: np.ndarray) -> None:
        """Store the experts of one engine step's tokens, by cache block and by request.

        Args:
            routes: [the step's tokens, layers, chosen], request after request.
        """
        batch = self._runner.input_batch
        starts = self._runner.query_start_loc.np
        table = batch.block_table[self._group]
        blocks = table.get_numpy_array()
        size = table.block_size
        unknown = np.full((size, *routes.shape[1:]), -1, np.int16)
        # vLLM schedules a request after those whose blocks it shares, but may reorder the batch.
        rows = sorted(range(batch.num_reqs), key=lambda row: batch.num_computed_tokens_cpu[row])
        for row in rows:
            done = int(batch.num_computed_tokens_cpu[row])
            new = routes[starts[row] : starts[row + 1]]
            for position, experts in enumerate(new, done):
                block = blocks[row, position // size]
                if block not in self._by_block:
                    self._by_block[block] = unknown.copy()
                self._by_block[block][position % size] = experts
            chunks = self._states[batch.req_ids[row]].routed_experts_chunks
            if not chunks or len(new) > 1:  # a prefill, perhaps again after a preemption
                cached = [self._by_block.get(b, unknown) for b in blocks[row, : done // size + 1]]
                chunks[:] = [np.concatenate(cached)[:done]]
            chunks.append(new)
