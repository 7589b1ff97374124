"""The trainer on GPUs. These need torch and megatron-core, but not vLLM."""

import pytest
import torch

from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import MAIN, assert_gradients, at
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.models import load_model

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


@at("one", "DP2")
def test_offload_frees_everything_and_changes_nothing(run, model_folder):
    results = run(cases.train_with_offload, model_folder("qwen3"), SAMPLES, torch.float32)
    for plain, offloaded, (whole, _, nothing) in results:
        assert whole > nothing == 0
        for name in plain:  # a GPU's kernels add in no fixed order
            assert (plain[name] - offloaded[name]).abs().mean() < 1e-5
