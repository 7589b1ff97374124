"""What megarl reads of a hybrid KV cache, whose recurrent states only a GPU's engine can share."""

from typing import ClassVar

import pytest

from tests.h100 import cases, test_engine

PROMPTS = [[token] * 40 for token in range(3, 7)]
NEW_TOKENS = 30


def cache_of(engine):
    """Return the cache's size, the counts since the last call, and the share that is in use now."""
    scheduler = engine.vllm.engine_core.engine_core.scheduler
    return engine.cache_size, engine.cache_use.take(), scheduler.kv_cache_manager.usage


@pytest.mark.slow
class TestTightHybridCache(cases.OnOneEngine):
    family = test_engine.TestHybrid.family
    changes: ClassVar[dict] = test_engine.TestHybrid.changes
    keys: ClassVar[list] = ["rollout.kv_cache_gb=0.0002"]

    def test_the_footprint_and_the_second_prefills(self, engine, folders):
        engine.sleep_and_load(folders[0])
        (answer,) = engine.ask(cases.requests(PROMPTS[:1], NEW_TOKENS))
        engine.decode(cases.HALF_WAY)
        ((size, _, usage),) = engine.run(cache_of)
        assert size.state > 0 and size.shares_prefixes
        assert usage * size.tokens == pytest.approx(size.footprint(len(answer.sequence) - 1))
        engine.abort([answer.request.id])

        engine.sample(cases.requests(PROMPTS, NEW_TOKENS))
        ((_, use, _),) = engine.run(cache_of)
        assert use.preemptions > 0 and use.recomputed_tokens > 0
        assert use.computed_tokens - use.recomputed_tokens == 4 * (40 + NEW_TOKENS - 1)
