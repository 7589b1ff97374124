"""The launchers, as a user starts them."""

import sys

import pytest

from tests.support.runs import (
    BIN,
    REWARDS,
    arguments,
    assert_replays,
    launch,
    step_metrics,
    torchrun,
)
from tests.support.worlds import ROOT

TRAIN = ROOT / "launch" / "train.py"


@pytest.mark.slow
def test_eight_ranks_with_fewer_prompts_than_replicas(model_folder, tmp_path):
    layout = ["actor.tensor_parallel=2", "actor.pipeline_parallel=2", "rollout.tensor_parallel=2"]
    code, output = launch([*torchrun(8), *arguments(model_folder("qwen3"), tmp_path, *layout)], 480)
    assert code == 0, output
    assert_replays(model_folder("qwen3"), tmp_path / "run")
    assert all(m["training/rollout_probs_diff_max"] < 1e-4 for m in step_metrics(tmp_path / "run"))
    ours = output[output.index("grpo on") :].splitlines()
    assert "trainer TP2 x PP2 x DP2, engine TP2 x DP4" in ours[1]
    assert [line.split()[0] for line in ours[2:]] == ["step", "step", "step", "wrote"]
    assert "ETA" in ours[2]


@pytest.mark.slow
def test_accelerate_launch(model_folder, tmp_path):
    command = [BIN / "accelerate", "launch", "--num_processes=1", TRAIN]
    code, output = launch([*command, *arguments(model_folder("llama"), tmp_path)])
    assert code == 0, output
    assert_replays(model_folder("llama"), tmp_path / "run")


@pytest.mark.parametrize(
    ("ranks", "mistake", "message"),
    [
        (1, "actor.tensor_parallel=2", "does not divide the number of ranks, 1"),
        (1, "data.train_files=nowhere.jsonl", "data.train_files: there is no file nowhere.jsonl"),
        (1, "reward.function=nowhere.py:f", "reward.function: there is no file nowhere.py"),
        (1, "model.path=./nowhere", "model.path: there is no folder ./nowhere"),
        (1, "model.path=nobody/nothing", "nobody/nothing is not a folder, and Hugging Face does"),
        (1, "actor.transformer_engine=true", "needs a GPU, bfloat16 and the transformer_engine"),
        (1, "--config", "expected one argument"),
        (2, "rollout.temprature=1", "Did you mean rollout.temperature?"),
        pytest.param(
            3,
            "actor.tensor_parallel=3",
            "does not fit this model's 4 attention heads",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mistake_gives_one_message(model_folder, tmp_path, monkeypatch, ranks, mistake, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, TRAIN] if ranks == 1 else torchrun(ranks)
    code, output = launch([*command, *arguments(model_folder("llama"), tmp_path, mistake)])
    assert code != 0
    assert output.count("megarl: error") == output.count(message) == 1
    assert "megarl/" not in output, "a traceback of ours"
    assert ranks > 1 or len(output.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_reward_that_raises_on_one_rank_ends_the_job(model_folder, tmp_path):
    reward = f"reward.function={REWARDS}:raises_on_rank_one"
    code, output = launch([*torchrun(2), *arguments(model_folder("llama"), tmp_path, reward)])
    assert code != 0
    assert output.count("megarl: ") == output.count("KeyError: 'planted in the reward'") == 1
