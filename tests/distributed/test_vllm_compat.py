"""Each test shows a behaviour of vLLM's that a patch in `compat/` works around.

One that fails after an upgrade means that its patch can go.
"""

import gc
import os
import random
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from megarl.config import RolloutConfig
from megarl.models.files import find_model
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.replica import Request
from tests.distributed.test_engine import asynchronous_scheduling, build
from tests.support.runs import forget_parallel_state


def plain_vllm(world, folder):
    from vllm import LLM, SamplingParams
    from vllm.distributed import parallel_state

    from megarl.compat import vllm_engine

    forget_parallel_state()
    arguments = engine_arguments(find_model(str(folder)), RolloutConfig(), torch.float32, 128, 4)
    random.seed(5)
    before, seen = random.getstate(), {}
    with mock.patch.object(torch, "set_num_threads") as ours, asynchronous_scheduling():
        engine = LLM(**arguments, load_format="dummy").llm_engine
        seen["disables set_num_threads"] = torch.set_num_threads is not ours
    _, at_collection, *_ = engine.engine_core._finalizer.detach()
    seen["seeds the global generators"] = random.getstate() != before
    seen["names shared memory alike in all jobs"] = os.environ["VLLM_DIST_IDENT"] == "//"

    engine.add_request("0", {"prompt_token_ids": [3]}, SamplingParams(detokenize=False))
    engine.step()
    engine.sleep(level=0, mode="keep")
    seen["pauses with a batch in flight"] = vllm_engine.has_batch_in_flight(engine)

    destroy = torch.distributed.destroy_process_group
    with mock.patch.object(
        torch.distributed, "destroy_process_group", side_effect=lambda g=None: g and destroy(g)
    ) as destroyed:
        at_collection()
    assert parallel_state._WORLD is None
    seen["destroys the default group"] = mock.call() in destroyed.call_args_list
    return seen


def test_vllm_still_behaves_as_if_it_owned_the_process(ranks, model_folder):
    (seen,) = ranks(1).run(plain_vllm, model_folder("llama"))
    assert seen == dict.fromkeys(seen, True)


def outlives_a_reload(world):
    from vllm.model_executor.model_loader import reload

    layer = torch.nn.Linear(2, 2, bias=False)
    reload.record_metadata_for_reloading(layer)
    reload.initialize_layerwise_reload(layer)
    layer.weight.weight_loader(layer.weight, torch.ones(2, 2))
    reload.finalize_layerwise_reload(layer, None)
    layer = weakref.ref(layer)
    gc.collect()
    return layer() is not None


def test_vllm_still_keeps_a_layer_that_it_has_reloaded(ranks):
    assert ranks(1).run(outlives_a_reload) == [True]


class Pool:
    pass


def allocator_with_sleeping_weights():
    """vLLM's real allocator, with made-up allocations: weights asleep, and a KV cache awake."""
    from vllm.device_allocator import cumem

    allocator = cumem.CuMemAllocator()
    for address, tag in [(1, "weights"), (2, "kv_cache")]:
        allocator.current_tag = tag
        allocator.python_malloc_callback((0, 64, address, 7))
        allocator.allocator_and_pools[tag] = [(Pool(), Pool())]
    allocator.pointer_to_data[1].is_asleep = True
    return allocator


def free_while_asleep(world):
    with mock.patch.object(torch.cuda, "synchronize"):
        return allocator_with_sleeping_weights().python_free_callback(1)


def test_vllm_would_still_unmap_sleeping_memory_again(ranks):
    assert ranks(1).run(free_while_asleep) == [(0, 64, 1, 7)]


def retire_allocator(world):
    from vllm.device_allocator import cumem

    from megarl.compat import vllm_engine

    allocator = allocator_with_sleeping_weights()
    pool = weakref.ref(allocator.allocator_and_pools["weights"][0][0])
    core = SimpleNamespace(shutdown=allocator.release_pools)  # as the GPU worker's does
    with (
        mock.patch.object(cumem.CuMemAllocator, "get_instance", lambda: allocator),
        mock.patch.object(cumem, "unmap_and_release") as unmap,
    ):
        vllm_engine.shut_down(mock.Mock(**{"engine_core.engine_core": core}), True)
    gc.collect()
    return [c.args[0] for c in unmap.call_args_list], allocator.get_current_usage(), bool(pool())


def test_closing_unmaps_each_allocation_once_and_empties_the_allocator(ranks):
    assert ranks(1).run(retire_allocator) == [([(0, 64, 2, 7)], 0, True)]


def sample_while_schedulers_expect_routes(world, folder, is_fixed):
    """Each rank's scheduler gets vLLM's own connector for routes, as it does on a GPU.

    There only the first rank's worker reports routes. No CPU worker does, so that is stood in for.
    """
    from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector

    from megarl.compat import vllm_engine, vllm_routes

    start = vllm_engine.start
    connector = AuxOutputSchedulerConnector()
    if world.rank == 0 and is_fixed:
        connector.take_output = mock.Mock(return_value=None)

    def start_with_connector(*arguments):
        llm = start(*arguments)
        llm.llm_engine.engine_core.engine_core.scheduler.aux_output_connector = connector
        return llm

    fix = vllm_routes.expect_only_on_first_rank if is_fixed else lambda engine: None
    with (
        mock.patch.object(vllm_engine, "start", start_with_connector),
        mock.patch.object(vllm_routes, "expect_only_on_first_rank", fix),
    ):
        engine = build(folder, tensor_parallel=2)
    engine.add(Request("0", [3, 4, 5], 4, 1.0, (), 0, cache_version=0))
    tokens = []
    try:
        while engine.busy:
            tokens += [token for delta in engine.step() for token in delta.tokens]
    except AssertionError as error:
        return str(error)
    finally:
        engine.close()
    return len(tokens), getattr(connector.take_output, "call_count", 0)


@pytest.mark.parametrize("is_fixed", [True, False])
def test_only_a_replicas_first_rank_waits_for_routes(ranks, model_folder, is_fixed):
    found = ranks(2).run(sample_while_schedulers_expect_routes, model_folder("qwen3_moe"), is_fixed)
    if is_fixed:
        assert found == [(4, 4), (4, 0)]
    else:
        assert "worker output is missing" in found[1]
