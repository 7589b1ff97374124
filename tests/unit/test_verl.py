import json
import re

import pytest

from megarl.cli import main
from megarl.config import load_config, task_configs, to_yaml
from megarl.config.checks import check_keys, ineffective_keys
from megarl.config.loading import FIELDS, flatten
from megarl.utils.errors import UserError
from megarl.verl import keys as verl_keys
from megarl.verl import translation as verl
from megarl.verl.keys import (
    ACTOR,
    CORRECTION,
    DISTILL,
    FSDP,
    HOST_FRACTION,
    HOST_OPTIMIZER,
    MEGATRON,
    MODEL,
    OPTIM,
    OVERLONG,
    ROLLOUT,
    TEACHER,
    TEACHERS,
    TRANSFORMER,
)
from tests.support.worlds import ROOT

EXAMPLE_KEYS = ROOT.parent / "shared" / "verl-keys.txt"
COMMANDS = ROOT.parent / "shared" / "verl" / "commands.jsonl"
ON_HOST = f"{HOST_OPTIMIZER}=True"
DISTILLING = (
    f"distillation.enabled=True {DISTILL}loss_mode=k1 {DISTILL}use_policy_gradient=True "
    f"{DISTILL}use_task_rewards=False"
)
TWO_TEACHERS = (
    f"+{TEACHERS}sums.key=org/sums +{TEACHERS}sums.model_path=adder "
    f"+{TEACHERS}code.key=org/code.v2 +{TEACHERS}code.model_path=coder "
    f"+{TEACHERS}code.inference.name=vllm"
)


def translated(arguments):
    """What differs from the defaults, and the notes."""
    notes, defaults = [], flatten(load_config())
    config = flatten(load_config(None, arguments.split(), notes.append))
    return {k: v for k, v in config.items() if v != defaults[k]}, "\n".join(notes)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"+{ROLLOUT}n=5 ++data.train_batch_size=4", {"rollout.n": 5, "data.batch_size": 4}),
        ("global_profiler.steps=[2,5]", {"trainer.profile_steps": [2, 5]}),
        ("global_profiler.steps=null trainer.profile_steps=null", {}),
        (f"rollout.n=3 {ROLLOUT}n=5", {"rollout.n": 5}),
        (f"{ROLLOUT}n=5 rollout.n=3", {"rollout.n": 3}),
        (
            "trainer.save_freq=-1 trainer.test_freq=5",
            {"trainer.save_every": 0, "trainer.eval_every": 5},
        ),
        (
            f"{ACTOR}use_kl_loss=True",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3", "algorithm.kl_cap": 10},
        ),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.1 "
            "algorithm.kl_penalty=mse",
            {"algorithm.kl_coef": 0.1, "algorithm.kl_in": "reward", "algorithm.kl_estimator": "k2"},
        ),
        (
            "algorithm.adv_estimator=grpo algorithm.norm_adv_by_std_in_grpo=False",
            {"algorithm.advantage": "dr_grpo"},
        ),
        ("data.truncation='error'", {"data.overlong_prompts": "error"}),
        ("data.truncation=left data.filter_overlong_prompts=True", {}),
        (
            f"{ROLLOUT}val_kwargs.top_p=0.7 {ROLLOUT}val_kwargs.temperature=0.6 {ROLLOUT}top_k=5",
            {"rollout.val_temperature": 0.6, "rollout.val_top_p": 0.7, "rollout.top_k": 5},
        ),
        ("trainer.critic_warmup=5", {"critic.warmup_steps": 4}),
        ("trainer.critic_warmup=0", {}),
        (
            "reward.reward_model.enable=True reward.reward_model.model_path=rm",
            {
                "reward.model": "rm",
                "reward.logit": True,
                "reward.device": "auto",
                "reward.workers": 1,
            },
        ),
        ("data.truncation=left", {"data.overlong_prompts": "left"}),
        (f"{ACTOR}clip_ratio_low=10", {"algorithm.clip_low": 1}),
        (f"{ACTOR}clip_ratio_high=null {ACTOR}clip_ratio=0.3", {"algorithm.clip_high": 0.3}),
        (f"{OPTIM}betas=[0.9,0.95]", {"actor.adam_betas": [0.9, 0.95]}),
        (
            f"{FSDP}param_offload=True {ACTOR}ulysses_sequence_parallel_size=4 "
            f"{ROLLOUT}dtype=bfloat16",
            {"actor.offload": True, "actor.context_parallel": 4, "model.dtype": "bfloat16"},
        ),
        (
            f"+{MODEL}override_config={{attention_dropout:0,rope_scaling:{{factor:4}}}}",
            {"model.overrides": {"rope_scaling": {"factor": 4}}},
        ),
        (
            "actor_rollout_ref.actor.router_replay.mode=R3 "
            "actor_rollout_ref.rollout.enable_rollout_routing_replay=True",
            {"actor.routing_replay": True},
        ),
        (
            f"{TRANSFORMER}moe_z_loss_coeff=0.1 {TRANSFORMER}moe_aux_loss_coeff=0.2 "
            f"{TRANSFORMER}moe_router_load_balancing_type=aux_loss",
            {
                "actor.moe_z_coef": 0.1,
                "actor.moe_balance_coef": 0.2,
                "actor.moe_balance_layers": "sum",
            },
        ),
        (
            f"{CORRECTION}rollout_is=token {CORRECTION}rollout_is_threshold=0.25_5",
            {
                "algorithm.correction": "token_mask",
                "algorithm.correction_floor": 0.25,
                "algorithm.correction_cap": 5,
            },
        ),
        (
            f"{CORRECTION}rollout_rs='token_k1,seq_max_k2' "
            f"{CORRECTION}rollout_rs_threshold='4,0.1'",
            {"algorithm.rejection": {"token_k1": [0.25, 4], "seq_max_k2": 0.1}},
        ),
        (
            f"{CORRECTION}rollout_rs=geometric {CORRECTION}rollout_rs_threshold=2 "
            f"{CORRECTION}rollout_rs_threshold_lower=0.25 "
            f"{CORRECTION}rollout_token_veto_threshold=0.1",
            {"algorithm.rejection": {"seq_mean_k1": [0.5, 4], "seq_max_k1": [0, 10]}},
        ),
        (f"{CORRECTION}bypass_mode=True", {"algorithm.correction": "bypass"}),
        (
            f"{ACTOR}use_kl_loss=True {ACTOR}kl_loss_type=abs algorithm.use_kl_in_reward=True",
            {
                "algorithm.kl_coef": 0.001,
                "algorithm.kl_estimator": "abs",
                "algorithm.reward_kl_coef": 0.001,
            },
        ),
        (
            f"distillation.enabled=True {TEACHER}model_path=t {DISTILL}loss_mode=k1 "
            f"{DISTILL}use_policy_gradient=True {DISTILL}use_task_rewards=False "
            f"{DISTILL}loss_max_clamp=9",
            {"algorithm.name": "distill", "algorithm.teacher": "t", "algorithm.teacher_gap_cap": 9},
        ),
        (
            "reward_model.overlong_buffer.enable=True reward_model.overlong_buffer.len=8",
            {"algorithm.overlong_buffer": 8, "algorithm.overlong_penalty": 1},
        ),
        (
            f"reward.reward_manager.name=dapo {OVERLONG}enable=True {OVERLONG}len=64 "
            "reward.reward_kwargs.max_resp_len=448",
            {"algorithm.overlong_buffer": 128, "algorithm.overlong_penalty": 2},
        ),
        (
            f"reward_model.reward_manager=dapo +{OVERLONG}enable=True +{OVERLONG}len=64",
            {"algorithm.overlong_buffer": 64, "algorithm.overlong_penalty": 1},
        ),
        (
            "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs.a.b=[1]",
            {"reward.function": "r.py:compute_score", "reward.kwargs": {"a": {"b": [1]}}},
        ),
        (
            f"algorithm.partial_rollout_max_split=4 {ROLLOUT}partial_rollout_mode=sync",
            {"rollout.partial.mode": "budget", "rollout.partial.max_age": 3},
        ),
        (
            f"{ROLLOUT}partial_rollout_max_split=2 {ROLLOUT}partial_rollout_mode=async "
            f"{ROLLOUT}rollout_threshold_rate=0.5",
            {
                "rollout.partial.mode": "stop",
                "rollout.partial.max_age": 1,
                "rollout.partial.oversample": 2,
            },
        ),
        (f"{MEGATRON}optimizer_offload=True {ROLLOUT}do_sample=True", {"actor.offload": True}),
        (f"{ON_HOST} {HOST_FRACTION}=1", {"actor.optimizer_offload": True}),
        (f"{ON_HOST} {HOST_FRACTION}=0", {}),
        (
            "trainer.logger=['console','tensorboard'] trainer.project_name=007 "
            "trainer.experiment_name=e",
            {
                "trainer.trackers": ["tensorboard"],
                "trainer.project": "007",
                "trainer.output_dir": "checkpoints/007/e",
            },
        ),
    ],
)
def test_a_key_is_translated(arguments, expected):
    assert translated(arguments) == (expected, "")


def test_a_fraction_of_the_optimizer_on_the_host_becomes_all_of_it():
    changes, notes = translated(f"{ON_HOST} {HOST_FRACTION}=0.5")
    assert changes == {"actor.optimizer_offload": True}
    assert notes.startswith(f"ignored {HOST_FRACTION}") and "all of the state" in notes


@pytest.mark.parametrize(
    "argument",
    [
        "trainer.nnodes=4",
        "global_profiler.tool=nsys",
        f"{HOST_FRACTION}=1",  # without optimizer_cpu_offload
        "critic.optim.override_optimizer_config.optimizer_cpu_offload=True",
        f"{ACTOR}kl_loss_coef=0.1",  # without use_kl_loss
        f"{TRANSFORMER}moe_aux_loss_coeff=0.01",  # without a balancing type
        "reward_model.model.path=rm",  # without reward_model.enable
        "model_engine=megatron",
        f"{FSDP}fsdp_size=8",
        "reward.reward_model.rollout.response_length=1",
        f"{ROLLOUT}rollout_threshold_rate=0.8",  # without splits
        "actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2",
        "--config-name ppo_megatron_trainer.yaml",
        "--config-path config",
    ],
)
def test_a_key_without_meaning_is_reported(argument):
    changes, notes = translated(argument)
    assert not changes and notes.startswith(f"ignored {argument.partition('=')[0]}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{ROLLOUT}quantization=fp8", "quantization=fp8 would change the result"),
        (f"{MEGATRON}dtype=float16", "dtype=float16 would change"),
        ("reward.reward_model.enable=True", "needs reward.reward_model.model_path"),
        ("reward_model.enable=True custom_reward_function.path=r.py", "beside a custom reward"),
        (f"{TRANSFORMER}moe_router_load_balancing_type=aux_loss", "moe_aux_loss_coeff"),
        ("--config-name=my_experiment", "Pass it as --config FILE"),
        (f"{DISTILLING} {TWO_TEACHERS} distillation.teacher_key=level", "Supported: data_source"),
        (f"{DISTILLING} {TWO_TEACHERS} {TEACHERS}code.key=org/sums", "another teacher's key"),
        (f"{DISTILLING} {TWO_TEACHERS} {TEACHERS}code.key=null", "code.key is not set"),
        (f"{DISTILLING} {TWO_TEACHERS} {TEACHER}model_path=t", "verl drops"),
        ("distillation.enabled=True", "use_task_rewards=True would change"),
        (f"{TRANSFORMER}moe_router_topk=1", "is not supported, and may change the result"),
        ("algorithm.adv_estimator=remax", "Supported: grpo, rloo, gae"),
        ("algorithm.adv_estimator=[a]", "is not supported"),
        (f"{ACTOR}use_kl_loss=True {ACTOR}kl_loss_type=full", "kl_loss_type=full"),
        (f"{ACTOR}use_kl_loss=maybe", "must be a value like False"),
        (f"{MODEL}path=a critic.model.path=b", "critic.model.path=b"),
        (f"{MEGATRON}use_dist_checkpointing=True", "would change the result"),
        (f"{ACTOR}novelty=1", "is not supported, and may change the result"),
        (f"{ACTOR}optim.lrr=1", f"Did you mean {ACTOR}optim.lr?"),
        ("actor.micro_batch_size=1", "unknown key"),
    ],
)
def test_what_would_change_the_result_is_refused(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        translated(arguments)


def test_a_verl_job_has_verls_defaults_and_its_config_runs_again(tmp_path):
    reward = ["custom_reward_function.path=r.py", "custom_reward_function.reward_kwargs.k=1"]
    config = load_config(None, [f"{MODEL}path=m", *reward])
    assert config.algorithm.has_critic and (config.rollout.n, config.actor.mini_batch_size) == (
        1,
        256,
    )
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "config.yaml")) == config
    changed = load_config(str(tmp_path / "config.yaml"), [f"{ACTOR}use_kl_loss=True"])
    assert changed.algorithm.kl_coef == 0.001


def test_verls_defaults_are_printed_where_they_apply():
    changes, notes = translated(f"{MODEL}path=m {ROLLOUT}n=4")
    assert changes["actor.recompute"] and changes["trainer.save_every"] == 0
    for key in changes.keys() - {"model.path", "rollout.n"}:
        assert f"{key}={changes[key]}" in notes
    assert "rollout.n=" not in notes


@pytest.mark.parametrize("recipe", ["quickstart", "dapo_qwen3_0.6b"])
def test_verls_defaults_never_override_a_recipe(recipe):
    notes = []
    config = load_config(recipe, [f"{MODEL}path=m"], notes.append)
    assert config == load_config(recipe, ["model.path=m"]) and notes == []


def test_a_file_of_verls_keys_has_verls_defaults(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {train_files: d, train_batch_size: 4}")
    assert load_config(tmp_path / "job.yaml", [f"{MODEL}path=m"]).algorithm.has_critic


def test_a_switch_of_verls_keeps_the_numbers_of_a_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "algorithm: {kl_coef: 0.05, kl_estimator: k2}\nmodel: {lora: {rank: 4, alpha: 8}}\n"
        "trainer: {steps: 50}"
    )
    keys = [f"{ACTOR}use_kl_loss=True", f"{MODEL}lora_rank=16", "trainer.total_epochs=2"]
    config = load_config(tmp_path / "mine.yaml", [*keys, "algorithm.norm_adv_by_std_in_grpo=False"])
    assert (config.algorithm.kl_coef, config.algorithm.kl_estimator) == (0.05, "k2")
    assert (config.model.lora.rank, config.model.lora.alpha) == (16, 8)
    assert (config.trainer.steps, config.trainer.max_epochs) == (50, 2)
    assert config.algorithm.advantage == "dr_grpo"


def test_of_two_keys_for_one_setting_the_earlier_is_reported():
    changes, notes = translated(f"data.seed=1 {MEGATRON}seed=2")
    assert changes == {"trainer.seed": 2} and notes.startswith("ignored data.seed: the later")


def test_each_of_several_teachers_is_a_task_over_the_rows_of_its_source(tmp_path):
    keys = f"{MODEL}path=m data.train_files=d data.val_files=v {DISTILLING} {TWO_TEACHERS}"
    config = load_config(None, keys.split())
    check_keys(config)
    assert ineffective_keys(config) == []
    found = {
        name: (task.algorithm.teacher, task.data.train_sources, task.data.skip_sources)
        for name, task in task_configs(config).items()
    }
    assert found == {
        "sums": ("adder", ["org/sums"], ["org/code.v2"]),
        "code": ("coder", ["org/code.v2"], ["org/sums"]),
    }
    assert [task.data.val_files for task in task_configs(config).values()] == [["v"], []]
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_the_table_names_only_real_keys():
    chosen = (key for options in verl_keys.CHOICES.values() for s in options.values() for key in s)
    targets = {
        *verl_keys.RENAMED.values(),
        *verl_keys.COUNTS.values(),
        *verl_keys.DEFAULTS,
        *chosen,
    }
    assert targets <= FIELDS.keys()


@pytest.mark.skipif(not EXAMPLE_KEYS.exists(), reason="needs the keys of verl's examples")
def test_every_key_of_verls_examples_is_known():
    keys = [line.split()[0] for line in EXAMPLE_KEYS.read_text().splitlines()[1:]]
    assert [key for key in keys if key not in FIELDS and not verl.knows(key)] == []


@pytest.mark.skipif(not COMMANDS.exists(), reason="needs the command lines of verl's examples")
def test_verls_own_command_lines():
    refused = []
    for line in COMMANDS.read_text().splitlines():
        try:
            check_keys(load_config(None, json.loads(line)["args"], lambda _: None))
        except UserError as error:
            refused.append(str(error))
    lacking = "use_dist_checkpointing|float16|fp8|forward_kl_topk|batch_normalize"
    assert len(refused) == 6 and all(re.search(lacking, message) for message in refused)
    assert "44 of 50" in (ROOT / "README.md").read_text()


def test_the_config_command_holds_no_layout_and_reads_no_file(capsys, tmp_path):
    def command(*overrides):
        main._config(*main.make_parser().parse_known_args(["config", *overrides]))
        return capsys.readouterr()

    keys = [f"{MODEL}path=/none", f"{MEGATRON}tensor_model_parallel_size=8", "trainer.nnodes=4"]
    keys += ["data.train_files=/none.parquet", "custom_reward_function.path=/none.py"]
    printed = command(*keys)
    (tmp_path / "printed.yaml").write_text(printed.out)
    assert load_config(tmp_path / "printed.yaml") == load_config(None, keys)
    assert "note: ignored trainer.nnodes" in printed.err
    assert command().out == to_yaml(load_config())
    wrong = [f"{ROLLOUT}quantization=fp8", f"{ROLLOUT}dtype=float16", f"{ACTOR}novelty=1"]
    with pytest.raises(UserError) as refusal:
        command(*keys, *wrong, "algorithm.adv_estimator=remax", "rollout.top_p=2")
    assert len(str(refusal.value).splitlines()) == 5
