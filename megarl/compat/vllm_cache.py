"""Reads the layout of vLLM's KV cache, and counts what its scheduler does with it.

vLLM's own statistics cost time for each request in each step, and do not say how many tokens a
preemption has cost.
"""

import math
from collections.abc import Callable
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec, SlidingWindowSpec


def layout(engine: Any) -> dict[str, Any]:
    """Return the fields of a `CacheSize` for an `LLMEngine`.

    vLLM sorts the layers into groups of one kind, which all draw their blocks from one pool.
    """
    scheduler = engine.engine_core.engine_core.scheduler
    config = scheduler.kv_cache_config
    specs = [group.kv_cache_spec for group in config.kv_cache_groups]
    recurrent = [spec for spec in specs if isinstance(spec, MambaSpec)]
    attention = [spec for spec in specs if not isinstance(spec, MambaSpec)]
    windowed = [spec for spec in attention if isinstance(spec, SlidingWindowSpec)]

    blocks_per_token = math.fsum(1 / spec.block_size for spec in attention or recurrent)
    # A window seldom starts where a block does, so on average it spans one more.
    windows = [spec.sliding_window + spec.block_size for spec in windowed]
    return {
        "tokens": (config.num_blocks - 1) / blocks_per_token,  # one is vLLM's null block
        "block": max(spec.block_size for spec in attention or recurrent),
        "window": max(windows, default=0),
        "windowed": math.fsum(1 / spec.block_size for spec in windowed) / blocks_per_token,
        "state": len(recurrent) / blocks_per_token,  # a block of each group, but for moments
        "shares_prefixes": scheduler.kv_cache_manager.enable_caching,
    }


def set_watermark(engine: Any, share: float) -> None:
    """Change an `LLMEngine`'s `watermark`, which vLLM itself reads only at its start.

    It does not go below the one that the engine was started with.
    """
    scheduler = engine.engine_core.engine_core.scheduler
    share = max(share, scheduler.scheduler_config.watermark)
    scheduler.kv_cache_manager.watermark_blocks = int(share * scheduler.kv_cache_config.num_blocks)


def watch(engine: Any, record: Callable[[int, int, int, float], None]) -> None:
    """Report each batch that an `LLMEngine` schedules from now on.

    Args:
        record: gets the batch's tokens, those among them that a preempted request had computed
            before, the requests that were preempted for it, and the share of the cache in use.
    """
    scheduler = engine.engine_core.engine_core.scheduler
    watcher = _Watcher(scheduler, record)
    scheduler.schedule = watcher.schedule
    scheduler._preempt_request = watcher.preempt


class _Watcher:
    """Wraps two methods of vLLM's scheduler, whether that is synchronous or asynchronous."""

    def __init__(self, scheduler: Any, record: Callable[[int, int, int, float], None]) -> None:
        self._scheduler = scheduler
        self._schedule = scheduler.schedule
        self._preempt = scheduler._preempt_request
        self._record = record
        self._preemptions = 0
        self._reached: dict[str, int] = {}  # how far each preempted request had been computed

    def preempt(self, request: Any, *args: Any, **kwargs: Any) -> None:
        # It may be preempted again before its chunked prefill has caught up.
        earlier = self._reached.get(request.request_id, 0)
        self._reached[request.request_id] = max(earlier, request.num_computed_tokens)
        self._preemptions += 1
        self._preempt(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._schedule(*args, **kwargs)
        if batch.total_num_scheduled_tokens or self._preemptions:
            recomputed = self._count_recomputed(batch.num_scheduled_tokens)
            usage = self._scheduler.kv_cache_manager.usage
            self._record(batch.total_num_scheduled_tokens, recomputed, self._preemptions, usage)
            self._preemptions = 0
        return batch

    def _count_recomputed(self, scheduled: dict[str, int]) -> int:
        """Count a batch's tokens that preempted requests did not find in the prefix cache."""
        count = 0
        for request_id, reached in list(self._reached.items()):
            request = self._scheduler.requests.get(request_id)
            if request is None:  # it has ended or been aborted
                del self._reached[request_id]
            elif request_id in scheduled:
                end = request.num_computed_tokens  # which already counts this batch
                start = end - scheduled[request_id]
                count += max(min(end, reached) - start, 0)
                if end >= reached:
                    del self._reached[request_id]
        return count
