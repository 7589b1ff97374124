"""The trainer on GPUs. These need torch and megatron-core, but not vLLM."""

from unittest import mock

import pytest
import torch

from megarl.distributed import device, pinned
from megarl.training.mixers import delta_rule, fused_delta
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import MAIN, assert_gradients, at
from tests.distributed.test_host_memory import weights_with_and_without
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.models import load_model
from tests.unit.test_delta_rule import scanned, worst_error

pytestmark = pytest.mark.gpu
SAMPLES = random_samples()


@pytest.mark.parametrize(
    ("dtype", "layers", "tolerance"),
    [
        (torch.float32, "null", 1e-4),
        (torch.bfloat16, "false", 0.1),  # torch's variable-length attention
        (torch.bfloat16, "null", 0.1),  # Transformer Engine, if it is installed
    ],
)
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@at(*MAIN)
def test_gradients(run, model_folder, name, dtype, layers, tolerance, record_property):
    model, overrides = load_model(model_folder(name)), [f"actor.transformer_engine={layers}"]
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    results = run(cases.gradients_with_shortcuts, model_folder(name), SAMPLES, overrides, dtype)
    assert_gradients(results, expected, record_property, tolerance)


@pytest.mark.parametrize(
    ("layout", "name", "keys"),
    [
        ((1, 1, 1), "qwen3_moe", []),
        ((2, 1, 1), "mixtral", ["actor.expert_parallel=2"]),
        ((2, 1, 1), "qwen3", ["actor.context_parallel=2"]),
        ((2, 1, 1), "qwen3_5_text", ["actor.context_parallel=2"]),
        ((2, 1, 2), "qwen3", ["actor.virtual_pipeline=2"]),
    ],
)
def test_experts_context_and_interleaving(run, model_folder, name, keys, record_property):
    model, folder = load_model(model_folder(name)), model_folder(name)
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    results = run(cases.gradients_with_shortcuts, folder, SAMPLES, keys)
    assert_gradients(results, expected, record_property)
    # In bfloat16 some tokens take another route, so only the whole gradient can be compared.
    _, metrics, _ = run(cases.gradients_with_shortcuts, folder, SAMPLES, keys, torch.bfloat16)[0]
    assert metrics["actor/grad_norm"] == pytest.approx(oracle.norm(expected), rel=0.1)


@at("one", "DP2")
def test_offload_frees_everything_and_changes_nothing(run, model_folder):
    results = run(cases.train_with_offload, model_folder("qwen3"), SAMPLES, torch.float32)
    for plain, offloaded, (whole, _, nothing) in results:
        assert whole > nothing == 0
        for name in plain:  # a GPU's kernels add in no fixed order
            assert (plain[name] - offloaded[name]).abs().mean() < 1e-5


def weights_with_registered_blocks(*arguments):
    with mock.patch.object(pinned, "LARGEST_CACHED_BLOCK", 0):
        return weights_with_and_without(*arguments)


@at("one", "DP2")
def test_the_optimizer_on_the_host_changes_nothing(run, model_folder):
    results = run(weights_with_registered_blocks, model_folder("qwen3"), torch.float32, [])
    for _, on_device, on_host in results:
        for name in on_device:  # a GPU's kernels add in no fixed order
            assert (on_device[name] - on_host[name]).abs().mean() < 1e-5


def on_the_devices_kernel(world):
    has_fla = device.has_linear_attention_kernel(torch.ones(1).to(device.current(), torch.bfloat16))
    scan = fused_delta.scan if has_fla else delta_rule.scan
    return scanned(scan, device.current(), torch.bfloat16, 128)


@at("one")
def test_the_delta_rule_on_the_devices_kernel(ranks, layout):
    """On a GPU that is flash-linear-attention's, if it is installed."""
    (found,) = ranks(1).run(on_the_devices_kernel)
    assert worst_error(found) < 0.03
