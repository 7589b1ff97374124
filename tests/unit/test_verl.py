import re

import pytest

from megarl.compat import verl, verl_keys
from megarl.compat.verl_keys import ACTOR, MEGATRON, MODEL, OVERLONG, ROLLOUT
from megarl.config import load_config, to_yaml
from megarl.config.loading import FIELDS, flatten
from megarl.utils.errors import UserError
from tests.support.worlds import ROOT

EXAMPLE_KEYS = ROOT.parent / "shared" / "verl-keys.txt"


def translated(arguments):
    """What differs from the defaults, and the notes."""
    notes, defaults = [], flatten(load_config())
    config = flatten(load_config(None, arguments.split(), notes.append))
    return {k: v for k, v in config.items() if v != defaults[k]}, "\n".join(notes)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"+{ROLLOUT}n=5 ++data.train_batch_size=4", {"rollout.n": 5, "data.batch_size": 4}),
        (f"rollout.n=3 {ROLLOUT}n=5", {"rollout.n": 5}),
        (f"{ROLLOUT}n=5 rollout.n=3", {"rollout.n": 3}),
        (
            "trainer.save_freq=-1 trainer.test_freq=5",
            {"trainer.save_every": 0, "trainer.eval_every": 5},
        ),
        (
            f"{ACTOR}use_kl_loss=True",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3"},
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
            f"{ROLLOUT}val_kwargs.do_sample=True {ROLLOUT}val_kwargs.temperature=0.6",
            {"rollout.val_temperature": 0.6},
        ),
        (
            f"+{OVERLONG}enable=True +{OVERLONG}len=64",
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
        (f"{MEGATRON}optimizer_offload=True {ROLLOUT}top_k=-1", {"actor.offload": True}),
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


@pytest.mark.parametrize(
    "argument",
    [
        "trainer.nnodes=4",
        f"{ACTOR}kl_loss_coef=0.1",  # without use_kl_loss
        f"{ROLLOUT}val_kwargs.temperature=1",  # without do_sample
        f"{ROLLOUT}rollout_threshold_rate=0.8",  # without splits
        "actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2",
        "--config-name ppo_megatron_trainer.yaml",
        "--config-path=config",
    ],
)
def test_a_key_without_meaning_is_reported(argument):
    changes, notes = translated(argument)
    assert not changes and notes.startswith(f"ignored {argument.partition('=')[0]}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{ROLLOUT}top_p=0.9", "top_p=0.9 would change the result"),
        ("data.truncation=left", "data.truncation=left would change"),
        ("algorithm.adv_estimator=remax", "Supported: grpo, rloo, gae"),
        ("algorithm.adv_estimator=[a]", "is not supported"),
        (f"{ACTOR}use_kl_loss=True {ACTOR}kl_loss_type=abs", "kl_loss_type=abs"),
        (f"{ACTOR}use_kl_loss=True algorithm.use_kl_in_reward=True", "are both on"),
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
