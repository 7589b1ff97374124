"""Where verl's meaning of a key differs from that of megarl's own, a verl job has verl's."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megarl.builder import Builder, _check_engine
from megarl.config import load_config
from megarl.config.checks import check_rollout
from megarl.data.rows import TRAIN
from megarl.formulas import objectives
from megarl.formulas.advantages import filter_value
from megarl.formulas.importance_sampling import rejected
from megarl.formulas.lr_schedule import rate_factor
from megarl.learners.estimator import AdvantageEstimator
from megarl.models.files import find_model
from megarl.rewards import handlers
from megarl.types import Episode, EpisodeSummary, Score, Sequence
from megarl.utils.errors import UserError
from megarl.verl.keys import ACTOR, CORRECTION, FILTER, MODEL, OPTIM, OVERLONG, ROLLOUT

DAPO = f"reward_model.reward_manager=dapo {OVERLONG}enable=True {OVERLONG}len=256"


def job(keys="", path="m"):
    return load_config(None, [f"{MODEL}path={path}", *keys.split()], lambda _: None)


def builder(config):
    return Builder(config, SimpleNamespace(rank=0, size=1))


def test_gspo_averages_over_each_sequence_and_leaves_the_other_terms():
    algorithm = job(f"{ACTOR}policy_loss.loss_mode=gspo {ACTOR}use_kl_loss=True").algorithm
    assert algorithm.aggregation == "seq-mean-token-mean"
    assert algorithm.penalty_aggregation == "token-mean"
    assert load_config(None, ["algorithm.loss=gspo"]).algorithm.aggregation == "token-mean"


@pytest.mark.parametrize(
    ("source", "response", "verls", "ours"),
    [
        ("math_dapo", "So.\nAnswer: 7", 1, 1),
        ("math_dapo", "Answer: 8", -1, 0),
        ("aime2024", "Answer: $\\boxed{7}$", 1, 1),
        ("aime2024", "It is \\boxed{7}.", 1, 1),
        ("aime2024", "It is 7.", -1, 1),
        ("openai/gsm8k", "#### 7", 1, 1),
        ("openai/gsm8k", "It is 7.", 0, 1),
        ("lighteval/MATH", "\\boxed{7}", 1, 1),
        ("lighteval/MATH", "#### 7", 0, 1),
        ("other", "It is 7.", 1, 1),
    ],
)
def test_the_built_in_scorers_values(source, response, verls, ours):
    for config, expected in ((job(), verls), (load_config(), ours)):
        score = handlers.for_function("math", {}, (), config.reward.verl_scores)
        numbers = score(data_source=source, solution_str=response, ground_truth="7", extra_info={})
        assert numbers["score"] == expected and numbers.get("acc", expected > 0) == (expected > 0)


@pytest.mark.parametrize(
    ("metric", "expected"), [("acc", 0), ("score", 0.25), ("seq_reward", -0.25), ("null", -0.25)]
)
def test_the_filter_compares_the_named_value(metric, expected):
    episode = Episode([Sequence([0] * 385, [0] + [1] * 384)], score=Score(0.25, {"acc": 0.0}))
    algorithm = job(f"{DAPO} {FILTER}enable=True {FILTER}metric={metric}").algorithm
    assert filter_value(algorithm, 512, episode) == expected
    assert filter_value(load_config(None, ["algorithm.name=dapo"]).algorithm, 512, episode) == 0.25
    with pytest.raises(UserError, match="but a sample has only: score, reward, acc"):
        filter_value(replace(algorithm, filter_metric="style"), 512, episode)


@pytest.mark.parametrize(("given", "is_limited"), [("null", False), (0, False), (3, True)])
def test_no_limit_on_the_batches_that_the_filter_draws(given, is_limited):
    rules = builder(job(f"{FILTER}enable=True {FILTER}max_num_gen_batches={given}")).rules
    assert rules.max_dropped == 3 * 1024 if is_limited else rules.max_dropped > 10**15


def test_only_the_dapo_manager_reads_the_overlong_buffer():
    assert job(DAPO).algorithm.overlong_penalty == 1
    for manager in ("naive", "null"):
        assert job(f"{DAPO} reward_model.reward_manager={manager}").algorithm.overlong_penalty == 0


def test_lora_reaches_the_experts(model_folder):
    def adapted(config):
        return {name.split(".")[-3] for name in builder(config).actor_spec.tensor_shapes()}

    folder = model_folder("qwen3_moe")
    ours = adapted(load_config(None, [f"model.path={folder}", "model.lora.rank=4"]))
    verls = adapted(job(f"{MODEL}lora.rank=4", folder))
    assert verls - ours == {"gate_proj", "up_proj", "down_proj"}


def test_each_spelling_of_lora_has_its_own_alpha():
    assert [job(f"{MODEL}lora{mark}rank=4").model.lora.alpha for mark in "._"] == [32, 16]


def test_the_validation_temperature_holds_without_do_sample():
    keys = f"{ROLLOUT}val_kwargs.do_sample=False {ROLLOUT}val_kwargs.temperature=0.6"
    assert job(keys).rollout.val_temperature == 0.6


def test_low_var_kl_is_capped_without_a_gradient():
    algorithm = job(f"{ACTOR}use_kl_loss=True {ACTOR}kl_loss_type=low_var_kl").algorithm
    logprobs = torch.tensor([-5.0, -1.0], requires_grad=True)
    kl = objectives.kl(logprobs, torch.zeros(2), algorithm.kl_estimator, algorithm.kl_cap)
    assert kl.tolist() == pytest.approx([10, math.e - 2])
    assert torch.autograd.grad(kl.sum(), logprobs)[0].tolist() == pytest.approx([0, 1 - math.e])
    assert load_config(None, ["algorithm.kl_coef=1"]).algorithm.kl_cap is None


@pytest.mark.parametrize(
    ("epochs", "steps", "expected"), [(2, 100, 6), (100, 5, 5), ("null", 999, 90)]
)
def test_the_run_ends_at_the_epochs_or_the_steps(epochs, steps, expected):
    keys = f"trainer.total_epochs={epochs} trainer.total_training_steps={steps}"
    inputs = builder(job(f"{keys} data.train_batch_size=4"))
    inputs.data[TRAIN] = range(12)
    assert inputs.steps == expected


def test_what_is_left_unset(model_folder):
    check_rollout(config := job(), 8)
    assert (config.rollout.tensor_parallel, config.trainer.save_every) == (2, 0)
    _check_engine(replace(find_model(str(model_folder("llama"))), heads=3), config.rollout)
    check_rollout(alone := job(), 1)
    assert config.rollout.tensor_parallel == alone.rollout.tensor_parallel == 1
    with pytest.raises(UserError, match="does not divide"):
        check_rollout(job(f"{ROLLOUT}tensor_model_parallel_size=2"), 1)


@pytest.mark.parametrize(
    "key",
    [
        *("reward.custom_reward_function.path", "data.custom_cls.path", "data.other_cls.path"),
        *("reward.reward_manager.name", "data.custom_cls.name", "trainer.some.name"),
        *("data.image_key", "data.image_patch_size", "data.image_size"),
        *(CORRECTION + name for name in ("bypass_mode", "rollout_rs", "loss_type", "rollout_x")),
        *("reward.reward_model.rollout.response_length", MODEL + "lora_rank", MODEL + "lora_size"),
    ],
)
def test_no_harmful_suggestion(key):
    try:
        config = job(f"{key}=x.py")
    except UserError as error:
        assert key in str(error) and "Did you mean" not in str(error)
    else:
        assert (config.model.path, config.data.answer_key) == ("m", None)
        assert (config.data.batch_size, config.rollout.max_response_length) == (1024, 512)


def test_reinforce_pp_with_a_baseline():
    scores, lengths = torch.tensor([[1.0, 0.0], [3.0, 3.0]]), torch.tensor([[1, 5], [2, 3]])
    summaries = [
        EpisodeSummary(
            g, i, 0, 1, 9, int(lengths[g, i]), 0, 0, True, "stop", Score(float(scores[g, i]))
        )
        for g in range(2)
        for i in range(2)
    ]
    algorithm = job("algorithm.adv_estimator=reinforce_plus_plus_baseline").resolved_algorithm
    found = AdvantageEstimator(None, algorithm, 8).from_scores(summaries).advantages
    centred = (scores - scores.mean(1, keepdim=True)).flatten()
    tokens = centred.repeat_interleave(lengths.flatten())
    assert list(found.values()) == pytest.approx(
        ((centred - tokens.mean()) / tokens.std()).tolist()
    )


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"token_k1": [0.3, 1.5]}, [0, 1, 1, 0, 0]),
        ({"seq_sum_k1": [0.6, 2]}, [1, 1, 1, 0, 0]),
        ({"seq_mean_k1": [0.6, 2]}, [0, 0, 0, 0, 0]),
        ({"seq_max_k1": [0, 1.5]}, [1, 1, 1, 0, 0]),
        ({"token_k3": 0.5, "seq_mean_k2": 9}, [0, 1, 0, 0, 0]),
    ],
)
def test_rejection_sampling(rules, expected):
    ratios = torch.tensor([1, 4, 0.5, 1.1, 0.9])  # pi over mu, in sequences of 3 and 2
    assert rejected(ratios.log(), torch.zeros(5), torch.tensor([3, 2]), rules).tolist() == expected


def test_the_schedule_by_ratios_and_the_critics_own():
    keys = "lr_warmup_steps_ratio=0.2 lr_scheduler_type=cosine min_lr_ratio=0.1 weight_decay=0.3"
    config = job(" ".join(OPTIM + key for key in keys.split()))
    factors = [rate_factor(config.actor, step, 10) for step in (1, 2, 7, 11)]
    assert factors == pytest.approx([0.5, 1, 0.55, 0.1])
    critic = config.critic.over(config.actor)
    assert critic.weight_decay == 0.01 and rate_factor(critic, 1, 10) == 1
