"""Partial rollout and DAPO on the real engine."""

from unittest import mock

import pytest

from tests.support.runs import (
    REWARDS,
    assert_fresh_tokens_agree,
    assert_replays,
    assert_same_run,
    dumps,
    step_metrics,
    train_in_place,
)

PARTIAL = ["rollout.max_response_length=60", "rollout.partial.oversample=2", "trainer.steps=5"]
# A kept cache admits no refills, so answers are carried only if their groups end at other times.
KEPT = ["rollout.partial.keep_kv=true", "rollout.max_response_length=200"]
DAPO = ["algorithm.name=dapo", f"reward.function={REWARDS}:starts_with_capital"]


def in_lockstep(world, overrides):
    """Or a fast machine ends every answer before the first reward is back, and carries none."""
    from megarl.rollout import loop, worker

    with mock.patch.object(worker, "lead", lambda *a: loop.lead(*a[:4], True, *a[5:])):
        train_in_place(world, overrides)


def assert_carried_within_limits(run, max_age=2, limit=60):
    groups = []
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        groups += {sample["group"] for sample in samples}
        assert len(samples) == 2 * 4
        versions = [v for sample in samples for v in sample["versions"] if v >= 0]
        current = metrics["step"] - 1
        assert metrics["partial/max_age"] == current - min(versions) <= max_age
        stale = 1 - versions.count(current) / len(versions)
        assert metrics["partial/stale_token_ratio"] == pytest.approx(stale)
        assert all(sum(v >= 0 for v in sample["versions"]) <= limit for sample in samples)
    assert len(groups) == len(set(groups)) == 10
    assert_fresh_tokens_agree(run)
    assert any(len(set(s["versions"])) > 2 for samples in dumps(run) for s in samples)
    assert max(m["training/rollout_probs_diff_max"] for m in step_metrics(run)) > 1e-3


@pytest.mark.parametrize("mode", ["stop", "budget"])
def test_dapo_and_each_tokens_log_prob_under_its_own_version(train, model_folder, mode):
    run = train(2, *PARTIAL, *DAPO, f"rollout.partial.mode={mode}", "rollout.deterministic=true")
    assert_carried_within_limits(run)
    assert_replays(model_folder("llama"), run, importance_cap=2.0, clip=(0.2, 0.28, 10.0))
    assert sum(metrics["filter/dropped_groups"] for metrics in step_metrics(run)) > 0
    for samples in dumps(run):
        assert {s["score"] for s in samples[:4]} == {s["score"] for s in samples[4:]} == {0, 1}
        for sample in samples:
            over = max(0, sum(v >= 0 for v in sample["versions"]) - 48)
            assert sample["reward"] == pytest.approx(sample["score"] - over / 12)


@pytest.mark.parametrize("mode", ["stop", pytest.param("budget", marks=pytest.mark.slow)])
def test_a_kept_cache_spares_the_prefill_and_serves_no_new_request(train, model_folder, mode):
    size = 2 if mode == "stop" else 1  # an engine at TP2 is slow on a busy CPU
    options = [*PARTIAL, f"rollout.partial.mode={mode}", f"rollout.tensor_parallel={size}"]
    options += [*KEPT, "data.shuffle=false"]
    run = train(size, *options, function=in_lockstep)
    assert_carried_within_limits(run, limit=200)
    assert_replays(model_folder("llama"), run, importance_cap=2.0, kept_kv=True)
    prefilled = sum(metrics["partial/reprefill_tokens"] for metrics in step_metrics(run))
    if mode == "stop":
        assert prefilled == 0
    else:  # a paused sample computes its last, partly filled block again
        options += ["rollout.partial.keep_kv=false", "trainer.resume=never"]
        run = train(size, *options, function=in_lockstep)
        assert prefilled < sum(m["partial/reprefill_tokens"] for m in step_metrics(run)) / 1.5


@pytest.mark.slow
def test_evaluation_between_steps_with_kept_requests(train, tmp_path):
    options = ["rollout.partial.mode=stop", *KEPT, "trainer.eval_every=2"]
    run = train(
        1, *PARTIAL, *options, f"data.val_files={tmp_path / 'train.jsonl'}", function=in_lockstep
    )
    assert_carried_within_limits(run, limit=200)


def test_a_deterministic_run_repeats_exactly(train, tmp_path):
    options = [*PARTIAL, *DAPO, "rollout.partial.mode=stop", "rollout.deterministic=true"]
    first, second = (train(2, *options, f"trainer.output_dir={tmp_path / n}") for n in "ab")
    assert_carried_within_limits(first)
    assert_same_run(first, second)


def test_requests_that_a_small_kept_cache_has_not_started_stay_fresh(train):
    options = ["rollout.partial.mode=stop", "rollout.partial.oversample=3", "trainer.steps=4"]
    # The cache holds less than a batch, so a step always trains on some that had to wait.
    options += ["rollout.partial.keep_kv=true", "rollout.kv_cache_gb=0.0009", "data.batch_size=6"]
    run = train(1, *options, function=in_lockstep)
    assert any(m["partial/fresh_token_ratio"] for m in step_metrics(run)[1:])
    assert_fresh_tokens_agree(run)
