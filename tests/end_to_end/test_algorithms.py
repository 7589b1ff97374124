"""Whole runs of the algorithms that need more than a formula."""

import pytest
import torch
import transformers

from tests.support import user_code
from tests.support.models import END, EOS, VOCAB, make_tokenizer
from tests.support.runs import assert_replays, dumps, step_metrics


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
    classifier, tokenizer = transformers.LlamaForSequenceClassification(config), make_tokenizer()
    for part in (classifier, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    options = [f"reward.model={tmp_path / 'judge'}", "reward.label=good", "reward.function=math"]
    options += [f"algorithm.advantage={user_code.__file__}:above_the_worst", "actor.epochs=2"]
    options += [f"algorithm.loss={user_code.__file__}:squared", "algorithm.correction=bypass"]
    run = train(1, *options, "trainer.steps=1", "actor.mini_batch_size=1")

    ((metrics,), (samples,)) = step_metrics(run), dumps(run)
    assert "timing_s/old_log_prob" not in metrics and metrics["actor/pg_loss"] > 0
    for sample in samples:
        text = sample["prompt"] + sample["response"] + "<end>"
        tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        assert tokens[0, -1] == END and EOS not in tokens
        expected = classifier(tokens).logits[0].softmax(0)[0].item()
        assert sample["score"] == pytest.approx(expected, abs=1e-5)
        worst = min(other["score"] for other in samples if other["group"] == sample["group"])
        assert sample["advantage"] == pytest.approx(sample["score"] - worst)
