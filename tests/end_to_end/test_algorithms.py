"""These tests make whole runs of the algorithms that need more than a formula."""

import re
import sys
from unittest import mock

import pytest
import torch
import transformers

from tests.support import oracle, user_code
from tests.support.models import END, EOS, VOCAB, load_model, make_tokenizer
from tests.support.runs import (
    TEMPERATURE,
    assert_replays,
    dumps,
    forget_parallel_state,
    step_metrics,
)
from tests.support.worlds import ROOT


def test_epochs_over_mini_batches(train, model_folder):
    run = train(1, "actor.epochs=2", "actor.mini_batch_size=1")
    assert_replays(model_folder("llama"), run, groups_per_update=1, epochs=2)


def test_ppo_warms_up_and_its_critic_resumes_at_another_layout(train, tmp_path):
    options = ["algorithm.name=ppo", "critic.warmup_steps=1", "critic.lr=1e-3", "rollout.n=1"]
    options += ["data.batch_size=6", "actor.mini_batch_size=3", "trainer.steps=4"]
    whole = step_metrics(train(1, *options, f"trainer.output_dir={tmp_path / 'whole'}"))
    assert ["actor/grad_norm" in metrics for metrics in whole] == [False, True, True, True]
    assert whole[0]["critic/values/mean"] == 0 < whole[1]["critic/values/mean"]

    train(2, *options, "actor.pipeline_parallel=2", "trainer.steps=2", "actor.offload=true")
    pieces = step_metrics(train(2, *options, "actor.tensor_parallel=2"))
    for name in ("critic/values/mean", "critic/vf_loss", "critic/grad_norm", "actor/grad_norm"):
        found, expected = ([m[name] for m in lines[1:]] for lines in (pieces, whole))
        assert found == pytest.approx(expected, rel=1e-3)


def test_a_users_functions_bypass_and_a_reward_model(train, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        id2label={0: "good", 1: "bad"},
        initializer_range=0.5,
    )
    classifier = transformers.LlamaForSequenceClassification(config)
    tokenizer = make_tokenizer()
    for part in (classifier, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    options = [f"reward.model={tmp_path / 'judge'}", "reward.label=good", "reward.function=math"]
    options += [f"algorithm.advantage={user_code.__file__}:above_the_worst", "actor.epochs=2"]
    options += [f"algorithm.loss={user_code.__file__}:squared", "algorithm.correction=bypass"]
    run = train(1, *options, "trainer.steps=1", "actor.mini_batch_size=1")

    (metrics,) = step_metrics(run)
    (samples,) = dumps(run)
    assert "timing_s/old_log_prob" not in metrics and metrics["actor/pg_loss"] > 0
    for sample in samples:
        text = sample["prompt"] + sample["response"] + "<end>"
        tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        assert tokens[0, -1] == END and EOS not in tokens
        expected = classifier(tokens).logits[0].softmax(0)[0].item()
        assert sample["score"] == pytest.approx(expected, abs=1e-5)
        worst = min(other["score"] for other in samples if other["group"] == sample["group"])
        assert sample["advantage"] == pytest.approx(sample["score"] - worst)


def run_the_manuals_algorithm(world, overrides):
    manual = (ROOT / "docs" / "algorithms.md").read_text()
    code = re.search(r"### A whole algorithm.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    forget_parallel_state()
    with mock.patch.object(sys, "argv", ["script.py", *overrides]):
        exec(code, {})


def test_an_algorithm_from_outside_the_package_trains(train, model_folder):
    keys = ["algorithm.kwargs.threshold=0.3", "trainer.steps=1", "data.batch_size=3"]
    run = train(2, *keys, function=run_the_manuals_algorithm)
    (metrics,) = step_metrics(run)
    (samples,) = dumps(run)
    model = load_model(model_folder("llama"))
    logprobs = [
        oracle.log_probs(model, s["tokens"], s["versions"], TEMPERATURE)[0] for s in samples
    ]
    good = torch.cat([own for own, s in zip(logprobs, samples, strict=True) if s["score"] >= 0.3])
    tokens = sum(map(len, logprobs))
    assert 0 < len(good) < tokens
    assert metrics["actor/good_tokens"] == pytest.approx(len(good) / tokens)
    expected = oracle.norm(oracle.gradients(model, -good.sum() / tokens))
    assert metrics["actor/grad_norm"] == pytest.approx(expected, rel=1e-4)


FLAKY_REWARD = """
def reward(solution_str, **_):
    if len(solution_str) % 3 == 0:
        raise ValueError("the grader is down")
    return -1 - sum(map(str.isupper, solution_str)) / 10
"""


def test_each_task_has_its_own_rule_for_failures_and_its_own_limit(train, model_folder, tmp_path):
    (tmp_path / "flaky.py").write_text(FLAKY_REWARD)
    limits = {"short": 10, "long": 20}
    keys = [f"reward.function={tmp_path / 'flaky.py'}:reward", "reward.max_failure_rate=1"]
    keys += ["data.train_files=", "data.batch_size=6", "trainer.steps=1", "algorithm.name=dr_grpo"]
    keys += ["algorithm.aggregation=token-mean", "algorithm.overlong_penalty=1"]
    for name, limit in limits.items():
        keys += [f"tasks.{name}.data.train_files={tmp_path / 'train.jsonl'}"]
        keys += [f"tasks.{name}.rollout.max_response_length={limit}"]
    run = train(2, *keys, "tasks.long.reward.unscored=mask")

    (samples,) = dumps(run)
    assert {s["task"] for s in samples if s["score"] is None} == set(limits)
    for sample in samples:
        group = [s for s in samples if s["group"] == sample["group"]]
        if sample["score"] is not None:
            limit = limits[sample["task"]]
            penalty = max(0, sample["versions"].count(0) - 0.8 * limit) / (0.2 * limit)
            assert sample["reward"] == pytest.approx(sample["score"] - penalty)
        elif sample["task"] == "short":
            others = [s["reward"] for s in group if s["score"] is not None]
            assert sample["reward"] == min(others, default=None)
        else:
            assert sample["reward"] is None
        rewards = [s["reward"] for s in group if s["reward"] is not None]
        if sample["reward"] is not None:
            mean = sum(rewards) / len(rewards)
            assert sample["advantage"] == pytest.approx(sample["reward"] - mean)
    model = load_model(model_folder("llama"))
    loss = oracle.grpo_loss(model, [s for s in samples if s["reward"] is not None], TEMPERATURE)
    expected = oracle.norm(oracle.gradients(model, loss))
    assert step_metrics(run)[0]["actor/grad_norm"] == pytest.approx(expected, rel=1e-4)
