"""Whole runs in which a reward gives some samples, or all of them, no score."""

import json

import pytest

from tests.support.runs import REWARDS, arguments, message_of, read_lines, write_prompts


def test_validation_counts_the_rows_on_which_its_own_reward_fails(train, tmp_path):
    file = write_prompts(tmp_path / "held_out.jsonl", count=5)
    options = [f"data.val_files={file}", f"reward.val_function={REWARDS}:right_or_raises"]
    run = train(1, *options, "trainer.steps=1", "rollout.val_n=1")
    metrics = read_lines(run / "metrics.jsonl")[-1]
    assert metrics["val-aux/held_out/failures"] == 2
    assert metrics["val-core/held_out/reward/mean@1"] == pytest.approx(0.6)
    assert metrics["val-core/held_out/reward/pass@1"] == pytest.approx(0.6)
    assert metrics["val-aux/held_out/acc/mean@1"] == pytest.approx(0.6)
    assert metrics["reward/unscored"] == 0 and "reward/capitals" in metrics
    assert sum(v for name, v in metrics.items() if name.startswith("finish/")) == pytest.approx(1)


def test_a_reward_that_cannot_score_ends_the_run_with_the_cause(ranks, model_folder, tmp_path):
    def message(*overrides):
        settings = arguments(model_folder("llama"), tmp_path, "trainer.steps=1", *overrides)
        return ranks(1).run(message_of, settings)[0]

    unlabelled = tmp_path / "unlabelled.jsonl"
    unlabelled.write_text(json.dumps({"question": "How many?"}) + "\n")
    listed = f"reward.function=[math,{REWARDS}:capitals]"
    assert "data.answer_key" in message(listed, f"data.train_files={unlabelled}")
    assert "None or NaN" in message(f"reward.function={REWARDS}:never_applies")
