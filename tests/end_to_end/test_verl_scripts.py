"""verl's command lines train, with a small model, small data and small sizes."""

import json
import os
from unittest import mock

import pytest
import torch

from megarl.verl.keys import TEACHERS
from tests.support import oracle
from tests.support.models import MODELS, load_model, make_tokenizer, write_model
from tests.support.runs import REWARDS, TEMPERATURE, dumps, read_lines, step_metrics, train_in_place
from tests.unit.test_verl import COMMANDS, DISTILLING

SIZES = {  # by the end of the key
    "parallel_size": 2,
    "pipeline_model_parallel_size": 1,
    "batch_size": 2,
    "rollout.n": 4,
    "max_prompt_length": 48,
    "max_response_length": 16,
    "overlong_buffer.len": 4,
    "total_epochs": 1,
}


def without_wandb(world, overrides):
    with mock.patch.dict(os.environ, WANDB_MODE="disabled"):
        train_in_place(world, overrides)


@pytest.mark.skipif(not COMMANDS.exists(), reason="needs the command lines of verl's examples")
@pytest.mark.parametrize(
    ("script", "metric"),
    [
        ("grpo_trainer/run_qwen3_8b_megatron.sh", "actor/kl_loss"),
        ("ppo_trainer/run_qwen3_8b_fsdp.sh", "critic/vf_loss"),
        ("dapo/run_dapo_qwen2.5_32b_rollout_corr.sh", "rollout_corr/rollout_is_mean"),
    ],
)
def test_a_script_trains(ranks, model_folder, tmp_path, script, metric):
    (line,) = (line for line in read_lines(COMMANDS) if line["source"].endswith(script))
    label = {"ground_truth": "5"}
    rows = [
        {"prompt": [{"role": "user", "content": f"count {i}"}], "reward_model": label}
        for i in range(4)
    ]
    (data := tmp_path / "digits.jsonl").write_text("\n".join(map(json.dumps, rows)))
    small = SIZES | {"_files": data, "model.path": model_folder("qwen3")}
    keys = [argument.partition("=")[0] for argument in line["args"]]
    shrunk = [f"{key}={value}" for end, value in small.items() for key in keys if key.endswith(end)]
    # A random model earns nothing from the math reward.
    shrunk += [f"custom_reward_function.path={REWARDS}", "custom_reward_function.name=capitals"]
    shrunk += [f"trainer.default_local_dir={tmp_path / 'run'}"]
    ranks(2).run(without_wandb, [*line["args"], *shrunk])

    steps = step_metrics(tmp_path / "run")
    assert len(steps) == 2 and steps[-1][metric] > 0 and steps[-1]["actor/grad_norm"] > 0
    assert max(step["training/rollout_probs_diff_max"] for step in steps) < 1e-4
    assert 0 <= steps[-1]["val-core/digits/reward/mean@1"] <= 1


def test_each_row_is_distilled_from_the_teacher_of_its_source(train, model_folder, tmp_path):
    rows = [{"prompt": f"count {i}", "data_source": f"org/{'ab'[i % 2]}"} for i in range(4)]
    data = tmp_path / "mixed.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    teachers = {
        "a": model_folder("llama"),  # the student itself
        "b": write_model(tmp_path / "other", **MODELS["llama"], seed=5),
    }
    keys = [*DISTILLING.split(), f"data.train_files={data}", "reward.function=math"]
    for name, folder in teachers.items():
        keys += [f"+{TEACHERS}{name}.key=org/{name}", f"+{TEACHERS}{name}.model_path={folder}"]
    run = train(2, *keys, "data.batch_size=4", "rollout.n=1", "trainer.steps=1")

    (samples,) = dumps(run)
    decode = make_tokenizer().decode
    found = {decode(sample["tokens"]).partition("count ")[2][0]: sample for sample in samples}
    assert [found[digit]["task"] for digit in "0123"] == ["a", "b", "a", "b"]
    assert [abs(found[digit]["advantage"]) < 1e-4 for digit in "0123"] == [True, False] * 2


def with_a_biased_engine(world, overrides):
    from megarl.rollout.engine import VllmEngine

    def step(engine, step=VllmEngine.step):
        return [
            delta._replace(
                logprobs=[
                    p + (t % 5 - 2) / 5 for t, p in zip(delta.tokens, delta.logprobs, strict=True)
                ]
            )
            for delta in step(engine)
        ]

    with mock.patch.object(VllmEngine, "step", step):
        train_in_place(world, overrides)


def test_rejection_normalised_weights_and_a_second_aggregation(train, model_folder):
    keys = ["correction=token", "correction_normalize=true", "rejection.token_k1=[0.7,1.3]"]
    keys += [
        "aggregation=seq-mean-token-mean",
        "penalty_aggregation=token-mean",
        "entropy_coef=0.5",
    ]
    keys = [f"algorithm.{key}" for key in keys]
    run = train(2, *keys, "trainer.steps=1", function=with_a_biased_engine)

    model, (samples,), (metrics,) = load_model(model_folder("llama")), dumps(run), step_metrics(run)
    terms = []
    for sample in samples:
        new, entropy = oracle.log_probs(model, sample["tokens"], sample["versions"], TEMPERATURE)
        weights = (new.detach() - oracle.sampled_values(sample, "logprobs")).exp()
        kept = (weights >= 1 / 1.3) & (weights <= 1 / 0.7)
        loss = (-sample["advantage"] * weights * new)[kept].sum() / kept.sum().clamp(min=1)
        terms.append((loss[None], weights, entropy[kept]))
    losses, weights, entropies = map(torch.cat, zip(*terms, strict=True))
    expected = oracle.gradients(model, losses.mean() / weights.mean() - 0.5 * entropies.mean())
    assert metrics["actor/grad_norm"] == pytest.approx(oracle.norm(expected), rel=1e-4)
    share = metrics["rollout_corr/rollout_rs_masked_fraction"]
    assert share == pytest.approx(1 - len(entropies) / len(weights)) and share > 0.2
