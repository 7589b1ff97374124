"""Each test shows what a patch in `compat/megatron_*.py` works around.

One that fails after an upgrade means that its patch can go.
"""

import contextlib
import inspect
from unittest import mock

import megatron.core
import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import utils
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe import moe_utils
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.compat import megatron_cpu, megatron_gpu, megatron_moe
from megarl.training import state
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import at
from tests.support.batches import random_samples
from tests.support.worlds import Ranks

on_0_16 = pytest.mark.skipif(
    not megatron.core.__version__.startswith("0.16."), reason="0.21 needs another set of patches"
)


class ReadBacks(TorchDispatchMode):
    """Counts the operators for which the host would wait on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket.__name__ in ("_local_scalar_dense", "masked_select")
        return function(*args, **kwargs or {})


def assert_same_without_read_backs(megatrons, ours, *args, **kwargs):
    with megatron_cpu.cuda_names(), ReadBacks() as before:
        expected = megatrons(*args, **kwargs)
    with ReadBacks() as after:
        found = ours(*args, **kwargs)
    torch.testing.assert_close(found, expected)
    assert before.count > after.count == 0


def test_megatrons_gradient_norm_still_waits_for_the_device():
    arguments = 0, None, [[torch.randn(3, 5), torch.randn(7)]], False
    assert_same_without_read_backs(
        utils.local_multi_tensor_l2_norm, megatron_gpu.l2_norm, *arguments
    )


def test_megatron_still_sums_a_tokens_experts_by_atomic_adds():
    assert "scatter_add_" in inspect.getsource(moe_utils.unpermute)


def test_megatrons_checkpoint_strategies_still_take_no_process_group():
    save, load = strategies.TorchDistSaveShardedStrategy, strategies.TorchDistLoadShardedStrategy
    for method in (save.__init__, save.save, load.__init__, load.load):
        assert not any("group" in name for name in inspect.signature(method).parameters)


def plans_over_the_gloo_group(world, folder, layout, target):
    engine, _ = cases.build(world, folder, layout)
    with mock.patch("megarl.compat.megatron_checkpoint.dcp", wraps=dcp) as spy:
        state.save([engine], target)
        state.load(engine, target)
    return [call.call_args.kwargs["process_group"] is world.group for call in (spy.save, spy.load)]


@at("one")
def test_saving_and_loading_plan_over_gloo(run, model_folder, tmp_path):
    assert run(plans_over_the_gloo_group, model_folder("llama"), tmp_path) == [[True, True]]


def sync_point_without_expert_parallel(world, folder, layout):
    engine, _ = cases.build(world, folder, layout)
    dispatcher = engine.chunks[0].decoder.layers[0].mlp.token_dispatcher
    dispatcher.preprocess(torch.tensor([[True, True, False, False]]))
    return dispatcher.cuda_sync_point


@at("one")
def test_megatrons_dispatcher_still_waits_for_token_counts_on_one_rank(run, model_folder):
    assert run(sync_point_without_expert_parallel, model_folder("mixtral")) != ["no_sync"]


def patches_that_an_update_can_do_without(world, folder):
    def works():
        with contextlib.suppress(Exception):
            return bool(cases.gradients_with_shortcuts(world, folder, (1, 1), random_samples()[:1]))
        return False

    originals = [(o, name, getattr(o, name, None)) for o, name, _ in megatron_cpu.patches()]
    assert not hasattr(moe_utils, "te_general_gemm")
    with mock.patch.object(megatron_moe, "define_router_gemm"):
        assert not works()
    assert works()
    needless = set()
    for owner, name, original in originals:
        with mock.patch.object(owner, name, original), mock.patch.object(megatron_cpu, "adapt"):
            needless |= {name} if works() else set()
    with mock.patch.object(megatron_cpu, "cuda_names", contextlib.nullcontext):
        assert not works()
    return needless


@on_0_16
def test_megatron_still_fails_on_a_cpu_without_each_patch(model_folder):
    with contextlib.closing(Ranks(1)) as unpatched:  # which the failures leave in no usable state
        (needless,) = unpatched.run(patches_that_an_update_can_do_without, model_folder("mixtral"))
    for_speed = {"_grad_accum_fusion_available", "dist_reduce_scatter_func", "dist_all_gather_func"}
    for_speed |= {"LinearWithGradAccumulationAndAsyncCommunication", "LinearWithFrozenWeight"}
    for_0_21 = {"is_current_stream_capturing", "current_stream"}
    assert needless == {*for_speed, *for_0_21, "fork", "synchronize"}
    # Only TP and PP reach the last two.
    assert "get_cuda_rng_tracker().fork()" in inspect.getsource(LanguageModelEmbedding.forward)
    assert "torch.cuda.synchronize()" in inspect.getsource(P2PCommunicator._communicate_shapes)
