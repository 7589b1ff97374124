"""What someone meets who brings a verl script and a folder of data."""

import contextlib
import io
import json
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.runs import (
    REWARDS,
    arguments,
    assert_replays,
    dumps,
    forget_parallel_state,
    read_lines,
    train_in_place,
    write_prompts,
)

VERL = """--config-path=config --config-name=ppo_megatron_trainer.yaml
algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False
data.train_files=['{data}'] data.val_files={data} data.train_batch_size=4 data.max_prompt_length=64
data.max_response_length=24 data.filter_overlong_prompts=True data.truncation='error'
A.model.path={model} A.actor.optim.lr=1e-3 A.actor.ppo_mini_batch_size=2
A.actor.ppo_micro_batch_size_per_gpu=4 A.actor.megatron.tensor_model_parallel_size=2
A.actor.use_kl_loss=True A.actor.kl_loss_coef=0.1 A.actor.kl_loss_type=low_var_kl
A.actor.entropy_coeff=0 A.rollout.name=vllm A.rollout.n=4 A.rollout.temperature=0.7
A.rollout.gpu_memory_utilization=0.6 A.ref.megatron.tensor_model_parallel_size=2
custom_reward_function.path={rewards} custom_reward_function.name=place_in_group
+custom_reward_function.reward_kwargs.scale=2 reward_model.reward_manager=batch
algorithm.partial_rollout_max_split=2 A.rollout.partial_rollout_mode=sync
trainer.logger=['console'] trainer.default_local_dir={run} trainer.n_gpus_per_node=2
trainer.val_before_train=False trainer.save_freq=-1 trainer.test_freq=3 trainer.total_epochs=2
"""


@pytest.mark.slow
def test_a_verl_command_line_with_a_batch_reward(ranks, model_folder, tmp_path):
    model, run, data = model_folder("llama"), tmp_path / "run", write_prompts(tmp_path / "d.jsonl")
    line = VERL.replace("A.", "actor_rollout_ref.")
    line = line.format(model=model, run=run, data=data, rewards=REWARDS)
    ranks(2).run(train_in_place, [*line.split(), "trainer.dump_samples=true"])
    assert_replays(model, run, groups_per_update=2, kl_coef=0.1, kl_cap=10, importance_cap=2.0)
    for samples in dumps(run):
        for sample in samples:
            group = [other["response"] for other in samples if other["group"] == sample["group"]]
            assert sample["score"] == 2 * sum(other < sample["response"] for other in group)
    lines = read_lines(run / "metrics.jsonl")
    assert [m["step"] for m in lines] == [1, 2, 3, 4]
    assert [m["step"] for m in lines if "val-core/d/reward/mean@1" in m] == [3, 4]

    subprocess.run([sys.executable, "-m", "megarl", "report", run], check=True)
    assert "Answers in step 4" in (run / "report.html").read_text()


def test_data_shows_the_rows_that_fit(model_folder, tmp_path):
    (tmp_path / "d.csv").write_text(f"Question;Answer\nshort;007\n{'long' * 20};1\n")
    settings = [f"data.train_files={tmp_path}/*.csv", "data.max_prompt_length=50"]
    command = [sys.executable, "-m", "megarl", "data", f"model.path={model_folder('llama')}"]
    result = subprocess.run([*command, *settings], capture_output=True, text=True, check=True)
    assert json.loads(result.stdout) == {
        "messages": [{"role": "user", "content": "short"}],
        "ground_truth": "007",
        "data_source": "d",
        "extra_info": {},
    }
    assert "dropped 1 prompts over 50" in result.stderr
    assert "'<s>user: short<end>assistant: '" in result.stderr


def _plant(side):
    """Spoil a weight of layer 2 on one side. The engine gets its weights from the trainer."""
    from megarl.models.reader import WeightReader
    from megarl.rollout.engine import VllmEngine

    def spoiled(name, tensor):
        return tensor.flip(0) if name == "model.layers.2.self_attn.v_proj.weight" else tensor

    read, load = WeightReader.read, VllmEngine.load_weights
    if side == "trainer":
        return mock.patch.object(
            WeightReader, "read", lambda s, n, part: spoiled(n, read(s, n, part))
        )
    return mock.patch.object(
        VllmEngine, "load_weights", lambda s, named: load(s, ((n, spoiled(n, t)) for n, t in named))
    )


def doctor(world, overrides, planted=None, ranks=None, gpu_gib=None, parity=False, recipe=None):
    from megarl.cli import doctor
    from megarl.config import load_config
    from megarl.config.checks import check_training
    from megarl.utils.errors import UserError

    forget_parallel_state()
    config, output = load_config(recipe, overrides), io.StringIO()
    check_training(config, ranks or world.size)
    with _plant(planted) if planted else contextlib.nullcontext():
        try:
            with contextlib.redirect_stdout(output):
                doctor.run(config, world, ranks or world.size, gpu_gib, parity)
        except UserError as error:
            output.write(f"error: {error}")
    return output.getvalue()


@pytest.mark.parametrize(
    ("layout", "planted", "wrong"),
    [
        ("actor.tensor_parallel=2", None, []),
        ("rollout.tensor_parallel=2", "engine", ["engine"]),
        ("actor.pipeline_parallel=2", "trainer", ["trainer", "engine"]),
    ],
)
def test_parity_names_the_first_wrong_layer(ranks, model_folder, tmp_path, layout, planted, wrong):
    settings = arguments(model_folder("qwen3"), tmp_path, layout)
    output, _ = ranks(2).run(doctor, settings, planted, parity=True)
    for side in ("trainer", "engine"):
        differs = f"FAIL  parity: the {side} first differs from transformers at layer 2,"
        assert (differs if side in wrong else f"ok    parity: the {side} is within") in output
    assert ("error: " in output) == bool(wrong) and "dry run failed" not in output
    assert not (tmp_path / "run").exists()


def test_the_doctor_tries_the_reward_and_plans_for_gpus(ranks, model_folder, tmp_path):
    def findings(*overrides, **options):
        settings = arguments(model_folder("llama"), tmp_path, *overrides)
        return ranks(1).run(doctor, settings, **options)[0]

    assert "ok    reward.function gives the label, and no answer: 1 and 0" in findings(
        "reward.function=math"
    )
    broken = findings(f"reward.function={REWARDS}:fails_on_one_row", "data.shuffle=false")
    assert "FAIL  reward.function fails on" in broken and "train.jsonl, line 3" in broken
    planned = findings("actor.pipeline_parallel=2", ranks=8, gpu_gib=80)
    assert "(bfloat16)" in planned and "ranks 4 to 7, update" in planned and "error" not in planned
    assert "FAIL  memory" in findings(gpu_gib=1)
    assert "ok    disk: up to" in planned and "for each of 3 steps" in planned
    assert "some steps cannot be replayed" in findings("trainer.record.max_gb=1e-6")
