"""Programs as agents on the real engine."""

import json
import shutil

import pytest

from tests.end_to_end.test_agents import episodes_of, leaves_nothing, turns_of
from tests.support import agents
from tests.support.models import make_tokenizer
from tests.support.runs import (
    ROOT,
    arguments,
    assert_fresh_tokens_agree,
    assert_replays,
    dumps,
    message_of,
    step_metrics,
)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_a_program_in_node_equals_the_oracle(train, model_folder, tmp_path):
    """Its groups are larger than the limit, and it is paused by budgets, updates and validation."""
    for name, count in (("rows", 5), ("held_out", 1)):
        lines = [json.dumps({"seed": seed}) + "\n" for seed in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    options = [
        f"rollout.agent_command=node {ROOT / 'tests' / 'support' / 'forks.mjs'}",
        f"data.train_files={tmp_path / 'rows.jsonl'}",
        f"data.val_files={tmp_path / 'held_out.jsonl'}",
        *("reward.function=math", "reward.add_math=false", "data.shuffle=false"),
        *("rollout.partial.mode=budget", "rollout.partial.oversample=2", "rollout.n=3"),
        *("rollout.max_programs=2", "rollout.max_response_length=42", "data.batch_size=1"),
        *("trainer.steps=2", "trainer.eval_every=1", "trainer.eval_at_start=false"),
    ]
    run = train(2, *options, function=leaves_nothing)
    assert_replays(model_folder("llama"), run, importance_cap=2.0)
    assert_fresh_tokens_agree(run)
    assert any(metrics["partial/stale_token_ratio"] for metrics in step_metrics(run))
    tokenizer = make_tokenizer()
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        assert metrics["tools/failures"] == 0 and metrics["actor/grad_norm"] > 0
        assert metrics["val-aux/held_out/unscored"] == 0
        for continued, forked in episodes_of(samples):
            turns = [*turns_of(continued), *turns_of(forked)]
            text = "".join(tokenizer.batch_decode(turns, skip_special_tokens=True))
            assert len(turns) == 3 and continued["score"] == pytest.approx(agents.variety(text))
    assert "an earlier line" in (run / "worker_logs/rollout.agent_command.rank_1.log").read_text()


def test_a_missing_program_is_refused_before_the_model_is_looked_for(ranks, tmp_path):
    settings = arguments(tmp_path / "no-model", tmp_path, "tasks.own.rollout.agent_command=nowhere")
    (message,) = ranks(1).run(message_of, settings)
    assert message == "tasks.own.rollout.agent_command: there is no program nowhere on the PATH"
