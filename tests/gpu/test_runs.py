"""Whole runs on GPUs. These need vLLM too."""

import pytest

from tests.distributed.layouts import MAIN, at
from tests.support.runs import arguments, assert_fresh_tokens_agree, launch, step_metrics, torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


@pytest.fixture
def train(layout, model_folder, tmp_path):
    """Each run has processes of its own, as a real job has."""
    size, tp, pp = layout

    def run(*overrides):
        split = f"actor.tensor_parallel={tp}", f"actor.pipeline_parallel={pp}"
        options = *split, "model.dtype=bfloat16", *overrides
        code, output = launch(
            [*torchrun(size), *arguments(model_folder("qwen3"), tmp_path, *options)], 900
        )
        assert code == 0, output
        lines = step_metrics(tmp_path / "run")
        assert_fresh_tokens_agree(tmp_path / "run", 0.005, "training/fresh_probs_diff_mean")
        assert all(line["rollout_corr/k3_kl"] < 0.05 for line in lines)
        return lines

    return run


@at(*MAIN)
def test_sleep_offload_and_resume(train, layout):
    options = ["rollout.sleep=true", "actor.offload=true", f"rollout.tensor_parallel={layout[0]}"]
    assert len(train(*options, "actor.lr=1e-2")) == 3
    assert len(train(*options, "actor.lr=1e-2", "trainer.steps=5")) == 5


@pytest.mark.parametrize("option", ["rollout.partial.keep_kv=true", "rollout.cuda_graphs=false"])
@at("one")
def test_partial_rollout(train, option):
    partial = ["rollout.partial.mode=stop", "rollout.max_response_length=100", "trainer.steps=6"]
    assert any(
        line["partial/stale_token_ratio"] for line in train(*partial, option, "actor.lr=1e-4")
    )
