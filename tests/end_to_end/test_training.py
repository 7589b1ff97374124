"""Whole runs on real Megatron and real vLLM."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarl.config import load_config
from tests.support.models import BOS, END, EOS, make_tokenizer
from tests.support.runs import (
    LR,
    REWARDS,
    assert_replays,
    dumps,
    read_lines,
    step_metrics,
    write_prompts,
)


@pytest.mark.parametrize(
    ("size", "model", "layout"),
    [
        (1, "llama3", ""),
        (2, "llama", "actor.pipeline_parallel=2 rollout.tensor_parallel=2"),
        (2, "qwen2", "actor.tensor_parallel=2"),
        pytest.param(
            4, "qwen3", "actor.tensor_parallel=2 rollout.tensor_parallel=4", marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_equals_its_replay(train, model_folder, size, model, layout, record_property):
    run = train(size, *layout.split(), "data.shuffle=false", "trainer.steps=5", model=model)
    assert_replays(model_folder(model), run)
    mismatch = [metrics["training/rollout_probs_diff_max"] for metrics in step_metrics(run)]
    assert len(mismatch) == 5 and all(value < 1e-4 for value in mismatch)
    record_property("mismatch", max(mismatch))
    assert not any("timing_s/old_log_prob" in metrics for metrics in step_metrics(run))


def test_mini_batches_a_reference_and_the_whole_handover(train, model_folder, tmp_path):
    """On a CPU, touching an offloaded tensor would crash the rank."""
    options = ["actor.mini_batch_size=1", "algorithm.kl_coef=0.5", "rollout.sleep=true"]
    options += ["actor.offload=true", "trainer.save_every=2", "trainer.eval_every=2"]
    options += [f"data.val_files={write_prompts(tmp_path / 'val.jsonl', count=1)}"]
    run = train(2, "data.batch_size=3", *options)
    assert_replays(model_folder("llama"), run, groups_per_update=1, kl_coef=0.5)
    for metrics in step_metrics(run):
        assert metrics["training/rollout_probs_diff_max"] < 1e-4
        assert metrics["actor/pg_clipfrac"] > 0 and metrics["actor/kl_loss"] > 0


def test_bfloat16(train):
    lines = step_metrics(train(1, "model.dtype=bfloat16", "actor.lr=1e-2", model="qwen3"))
    assert all(0 < metrics["training/rollout_probs_diff_mean"] < 0.005 for metrics in lines)
    assert all(metrics["rollout_corr/k3_kl"] < 0.01 for metrics in lines)


def test_skipped_samples_and_no_log_probs_from_the_engine(train, model_folder):
    options = [f"reward.function={REWARDS}:starts_with_capital", "rollout.n=2", "trainer.steps=9"]
    run = train(1, "rollout.calculate_log_probs=false", "data.batch_size=1", *options)
    assert {m["actor/grad_norm"] == 0 for m in step_metrics(run)} == {True, False}
    assert_replays(model_folder("llama"), run)
    assert not any(key.startswith(("training/", "rollout_corr/")) for key in step_metrics(run)[0])


def test_a_cache_too_small_for_the_batch(train, model_folder):
    """vLLM then evicts requests and computes them again."""
    run = train(
        1, "rollout.kv_cache_gb=0.0005", "rollout.max_response_length=60", "trainer.steps=1"
    )
    assert_replays(model_folder("llama"), run)


def test_the_schedule_the_cap_and_tolerated_failures(train):
    options = ["actor.warmup_steps=2", "actor.lr_schedule=linear", "trainer.steps=4"]
    options += ["algorithm.correction=token", "algorithm.correction_cap=0.5", "data.shuffle=false"]
    run = train(1, *options, f"reward.function={REWARDS}:fails_on_one_row")
    lines = step_metrics(run)
    assert [m["actor/lr"] / LR for m in lines] == pytest.approx([0.5, 1, 1, 0.5])
    assert {m["rollout_corr/rollout_is_max"] for m in lines} == {0.5}
    assert [m["reward/failures"] for m in lines] == [0, 4, 0, 0]
    assert [s["row"] for samples in dumps(run) for s in samples[::4]] == [0, 1, 2, 3, 4, 5, 6, 0]


def test_samples_differ_and_the_seed_repeats_them(train, tmp_path):
    def tokens(size, seed):
        folder = f"trainer.output_dir={tmp_path}/{size}-{seed}"
        one_row = f"data.train_files={write_prompts(tmp_path / 'one.jsonl', count=1)}"
        run = train(size, one_row, folder, f"trainer.seed={seed}", "trainer.steps=1")
        return [tuple(sample["tokens"]) for sample in dumps(run)[0]]

    on_two_replicas = tokens(2, 0)
    assert len(set(on_two_replicas)) == 8
    assert on_two_replicas == tokens(1, 0) != tokens(1, 1)


def test_what_a_run_writes(train, tmp_path, model_folder):
    val = write_prompts(tmp_path / "val.jsonl", count=1)  # fewer rows than replicas
    options = ["trainer.eval_every=2", "rollout.val_n=3", "rollout.val_temperature=1"]
    limits = ["data.max_prompt_length=53", "rollout.max_total_length=60", "rollout.n=24"]
    options += ["trainer.trackers=tensorboard", "trainer.project=mine"]
    run = train(2, f"data.val_files={val}", *options, *limits)

    lines = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert [line["step"] for line in lines if "val-core/val/reward/mean@3" in line] == [0, 2, 3]
    assert {"val-core/val/reward/pass@3", "val-aux/val/capitals/mean@3"} < lines[0].keys()
    assert lines[0]["val-aux/val/capitals/mean@3"] % 1 > 0, "three different answers"
    assert load_config(str(run / "config.yaml")).model.path == str(model_folder("llama"))
    board = EventAccumulator(str(run / "tensorboard" / "mine")).Reload()
    logged = [event.value for event in board.Scalars("critic/score/mean")]
    assert logged == pytest.approx([line["critic/score/mean"] for line in lines[1:]])

    tokenizer, questions = make_tokenizer(), read_lines(tmp_path / "train.jsonl")
    for metrics, samples in zip(lines[1:], dumps(run), strict=True):
        for sample in samples:
            start = sample["versions"].count(-1)
            prompt, response = sample["tokens"][:start], sample["tokens"][start:]
            assert sample["versions"][start:] == [metrics["step"] - 1] * len(response)
            assert prompt.count(BOS) == 1 and len(prompt) <= 53
            assert questions[sample["row"]]["question"] in tokenizer.decode(prompt)
            assert not {EOS, END} & set(response[:-1])
            assert sample["finish"] == ("stop" if response[-1] in (EOS, END) else "length")
            assert sample["finish"] == "stop" or len(response) == min(24, 60 - len(prompt))
        assert metrics["perf/total_num_tokens"] == sum(len(s["tokens"]) for s in samples)
        clipped = [sample["finish"] == "length" for sample in samples]
        assert metrics["response_length/clip_ratio"] == pytest.approx(sum(clipped) / 48)
        assert metrics["reward/capitals"] > 0
    assert {s["tokens"][-1] for samples in dumps(run) for s in samples} >= {EOS, END}


def test_an_earlier_run_is_kept(train):
    first = (train(1, "trainer.steps=1") / "metrics.jsonl").read_text()
    run = train(1, "trainer.steps=2", "trainer.resume=never")
    assert (run / "earlier" / "1" / "metrics.jsonl").read_text() == first
    assert (run / "earlier" / "1" / "checkpoints" / "step_1").is_dir()
    assert len(step_metrics(run)) == 2


def test_reward_rises(train):
    run = train(
        1, "trainer.steps=25", "actor.lr=3e-3", "rollout.n=8", "rollout.max_response_length=8"
    )
    scores = [metrics["critic/score/mean"] for metrics in step_metrics(run)]
    assert sum(scores[-5:]) / 5 > sum(scores[:5]) / 5 + 0.2
