"""Episodes of several turns on the real engine."""

import itertools
import json
import signal

import pytest

from megarl.checkpoint.format import read_manifest
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients
from tests.end_to_end.test_resume import saved_groups, stop_in_a_rollout
from tests.support import oracle, user_code
from tests.support.models import END, EOS, load_model, make_tokenizer
from tests.support.runs import (
    TEMPERATURE,
    arguments,
    assert_fresh_tokens_agree,
    assert_replays,
    dumps,
    step_metrics,
)


@pytest.fixture
def episodes(tmp_path):
    """The settings for one of the environments in `user_code`."""
    rows = [
        {"question": f"q {i}", "extra_info": {"row": i, "log": str(tmp_path / "calls")}}
        for i in range(5)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lambda name: [
        f"rollout.environment={user_code.__file__}:{name}",
        f"data.train_files={tmp_path / 'rows.jsonl'}",
        "data.shuffle=false",
        "data.max_prompt_length=40",
        "rollout.max_response_length=180",
    ]


def spans(sample):
    """The prompt, and then turns and observations in alternation."""
    pairs = zip(sample["tokens"], sample["versions"], strict=True)
    return [[t for t, _ in run] for _, run in itertools.groupby(pairs, lambda pair: pair[1] >= 0)]


@pytest.mark.slow
def test_three_turns_at_tp2(train, ranks, model_folder, episodes, record_property):
    layout = ["actor.tensor_parallel=2", "rollout.tensor_parallel=2", "trainer.steps=2"]
    run = train(2, *episodes("three_turns"), *layout, model="qwen3")
    mismatch = max(metrics["training/rollout_probs_diff_max"] for metrics in step_metrics(run))
    record_property("mismatch", mismatch)
    assert mismatch < 1e-4 and step_metrics(run)[0]["num_turns/max"] == 3
    assert_replays(model_folder("qwen3"), run)

    tokenizer, samples = make_tokenizer(), dumps(run)[0]
    for sample in samples:
        _, *rest = spans(sample)
        assert len(rest) == 2 * sample["turns"] - 1
        for number, (turn, observation) in enumerate(zip(rest[::2], rest[1::2], strict=False), 1):
            closing = {END: "", EOS: "<end>"}[turn[-1]]
            # This tokenizer has no < or >, so of the forged token only the letters are left.
            assert (
                tokenizer.decode(observation) == f"{closing}tool: b {number}endab<end>assistant: "
            )

    model, overrides = load_model(model_folder("qwen3")), [f"rollout.temperature={TEMPERATURE}"]
    expected = oracle.gradients(model, oracle.grpo_loss(model, samples, TEMPERATURE))
    results = ranks(2).run(cases.gradients, model_folder("qwen3"), (2, 1), samples, overrides)
    assert_gradients(results, expected, record_property)


def test_each_limit_ends_an_episode_cleanly(train, model_folder, episodes):
    limits = [
        "rollout.max_turns=2",
        "rollout.max_observation_length=120",
        "rollout.max_response_length=120",
        "rollout.n=16",
        "trainer.steps=1",
    ]
    run = train(
        1, *episodes("by_row"), *limits, "data.batch_size=5", "rollout.max_total_length=130"
    )
    ended = [s for s in dumps(run)[0] if s["tokens"][-1] in (END, EOS) and len(s["tokens"]) < 110]
    assert {(s["row"], s["finish"], s["turns"]) for s in ended} == {
        (0, "turns", 2),
        (1, "observation", 1),
        (2, "length", 1),
        (3, "failure", 1),
        (4, "stop", 1),
    }
    assert all(s["versions"][-1] == 0 and len(s["tokens"]) <= 130 for s in dumps(run)[0])
    failed = sum(sample["finish"] == "failure" for sample in dumps(run)[0])
    assert step_metrics(run)[0]["tools/failures"] == failed
    assert_replays(model_folder("llama"), run)


def test_a_slow_call_stalls_only_its_own_episode(train, episodes):
    options = [*episodes("first_call_waits_for_the_others"), "rollout.tool_timeout_s=30"]
    (metrics,) = step_metrics(train(1, *options, "trainer.steps=1"))
    assert metrics["tools/failures"] == 0 and metrics["num_turns/max"] == 3


def test_episodes_outlast_updates_and_a_stop(train, ranks, model_folder, episodes, tmp_path):
    options = [*episodes("logged"), "rollout.partial.mode=stop", "rollout.partial.oversample=2"]
    options += ["trainer.steps=3"]
    settings = arguments(model_folder("llama"), tmp_path, *options)
    ranks(1).run(stop_in_a_rollout, settings, 0, signal.SIGUSR1, after_steps=60)
    (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
    saved = [s for group in saved_groups(checkpoint).values() for s in group.episodes]
    assert read_manifest(checkpoint).step == 0
    assert any(
        sample.messages and sample.sequence.last_turn and not sample.finish for sample in saved
    )

    run = train(1, *options)
    assert_replays(model_folder("llama"), run, importance_cap=2.0)
    assert_fresh_tokens_agree(run)
    samples = [sample for step in dumps(run) for sample in step]
    pairs = [pair for s in samples if s["turns"] > 1 for pair in itertools.pairwise(s["versions"])]
    assert any(0 <= earlier < later for earlier, later in pairs), "an update in mid-turn"
    # Two samples may well both say nothing, but not the same several characters.
    calls = [line for line in (tmp_path / "calls").read_text().splitlines() if "''" not in line]
    assert len(calls) == len(set(calls)) > 20
