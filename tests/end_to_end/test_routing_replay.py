"""The engine's choice of experts, on its way to the trainer."""

import pytest

from tests.support.runs import REPEATABLE, assert_replays, assert_same_run, step_metrics

REPLAY = "actor.routing_replay=true"


def mean(run, metric):
    return sum(values := [line[metric] for line in step_metrics(run)]) / len(values)


@pytest.mark.slow
def test_replay_in_bfloat16_closes_the_gap(train, tmp_path, record_property):
    """Without updates, so that both runs sample the same tokens."""
    keys = [
        "model.dtype=bfloat16",
        "actor.lr=0",
        "rollout.max_response_length=60",
        "rollout.deterministic=true",
    ]
    plain = train(1, *keys, model="glm4_moe")
    replayed = train(1, *keys, REPLAY, f"trainer.output_dir={tmp_path / 'other'}", model="glm4_moe")
    shares = [mean(run, "moe/routed_differently") for run in (plain, replayed)]
    gaps = [mean(run, "training/rollout_probs_diff_mean") for run in (plain, replayed)]
    record_property("shares_and_gaps", (shares, gaps))
    assert shares[0] > 0.005 and shares[1] == 0 < mean(replayed, "moe/router_disagreement")
    assert gaps[1] < 0.9 * gaps[0]


@pytest.mark.parametrize(
    "layout",
    [
        "actor.pipeline_parallel=2 actor.recompute=true",
        "actor.tensor_parallel=2 actor.expert_parallel=2 rollout.tensor_parallel=2",
    ],
)
def test_replay_in_float32_has_the_oracles_gradient(train, model_folder, layout):
    """The prompts are longer than a block, so most samples find their routes in the cache."""
    run = train(2, REPLAY, *layout.split(), 'rollout.stop=["Q"]', model="qwen3_moe")
    assert_replays(model_folder("qwen3_moe"), run)
    assert mean(run, "moe/router_disagreement") == 0 and mean(run, "moe/routed_tokens") == 1


def test_routes_pass_through_partial_rollout_and_a_checkpoint(train, tmp_path):
    keys = [REPLAY, *REPEATABLE, "model.dtype=bfloat16", "rollout.n=2"]
    whole = train(1, *keys, f"trainer.output_dir={tmp_path / 'whole'}", model="qwen3_moe")
    train(1, *keys, "trainer.steps=1", model="qwen3_moe")
    assert '"routes"' in next(tmp_path.glob("run/**/part_0.json")).read_text()
    assert_same_run(train(1, *keys, model="qwen3_moe"), whole)
    assert mean(whole, "moe/routed_tokens") == 1 and mean(whole, "moe/routed_differently") == 0
