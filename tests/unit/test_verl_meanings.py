"""Where verl's meaning of a key differs from that of megarl's own, a verl job has verl's."""

import math
from dataclasses import replace

import pytest
import torch

from megarl.algorithms.estimator import AdvantageEstimator
from megarl.algorithms.grading import Grader
from megarl.config import load_config
from megarl.config.checks import check_rollout
from megarl.formulas import objectives
from megarl.formulas.importance_sampling import rejected
from megarl.formulas.lr_schedule import rate_factor
from megarl.rewards.transcript import Problem, Transcript
from megarl.tasks.math.reward import MathReward
from megarl.types import Episode, EpisodeSummary, Score, Sequence
from megarl.utils.errors import UserError
from megarl.verl.keys import ACTOR, CORRECTION, FILTER, MODEL, OPTIM, OVERLONG, ROLLOUT

DAPO = f"reward_model.reward_manager=dapo {OVERLONG}enable=True {OVERLONG}len=256"


def job(keys="", path="m"):
    return load_config(None, [f"{MODEL}path={path}", *keys.split()], lambda _: None)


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
        reward = MathReward(verl_scores=config.reward.verl_scores)
        transcript = Transcript([], [], response, response, [], 0)
        (outcome,) = reward(Problem(source, "7", {}, ""), [transcript])
        assert (outcome.score, outcome.passed) == (expected, expected > 0)


def episode(tokens, score, acc):
    sequence = Sequence([0] * (tokens + 1), [0] + [1] * tokens)
    return Episode([sequence], "stop", score=Score(score, {"acc": acc}))


@pytest.mark.parametrize(
    ("metric", "differs_in"),
    [("acc", {"acc"}), ("score", {"score"}), ("seq_reward", {"score", "length"})],
)
def test_the_filter_compares_the_named_value(metric, differs_in):
    algorithm = job(f"{DAPO} {FILTER}enable=True {FILTER}metric={metric}").algorithm
    others = {"acc": (9, 0.25, 1.0), "score": (9, 0.5, 0.0), "length": (384, 0.25, 0.0)}
    keeps = Grader(algorithm, "lowest", 512)
    kept = {name for name in others if keeps([episode(9, 0.25, 0.0), episode(*others[name])])}
    assert kept == differs_in
    with pytest.raises(UserError, match="but a sample has only: score, reward, acc"):
        Grader(replace(algorithm, filter_metric="style"), "lowest", 512)([episode(9, 1, 1)] * 2)


def test_the_filter_compares_the_penalised_reward_by_default():
    assert job(f"{FILTER}enable=True").algorithm.filter_metric == "reward"
    assert load_config(None, ["algorithm.name=dapo"]).algorithm.filter_metric == "score"


@pytest.mark.parametrize(("given", "limit"), [("null", None), (0, None), (3, 3)])
def test_no_limit_on_the_batches_that_the_filter_draws(given, limit):
    config = job(f"{FILTER}enable=True {FILTER}max_num_gen_batches={given}")
    assert config.algorithm.max_dropped_batches == limit


def test_only_the_dapo_manager_reads_the_overlong_buffer():
    assert job(DAPO).algorithm.overlong_penalty == 1
    for manager in ("naive", "null"):
        assert job(f"{DAPO} reward_model.reward_manager={manager}").algorithm.overlong_penalty == 0


def test_a_reward_model_takes_the_place_of_the_manager_and_of_the_built_in_scorers():
    config = job(f"{DAPO} reward_model.enable=True reward_model.model.path=judge")
    assert (config.reward.model, config.reward.verl_scores) == ("judge", False)
    assert config.algorithm.overlong_penalty == 0


def test_lora_reaches_the_experts():
    assert job(f"{MODEL}lora.rank=4").model.lora.experts
    assert not load_config(None, ["model.lora.rank=4"]).model.lora.experts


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
    ("epochs", "steps", "expected"),
    [(2, 100, (1, 2, 100)), ("null", 999, (1, 30, 999)), (2, "null", (2, None, None))],
)
def test_the_run_ends_at_the_epochs_or_the_steps(epochs, steps, expected):
    trainer = job(f"trainer.total_epochs={epochs} trainer.total_training_steps={steps}").trainer
    assert (trainer.epochs, trainer.max_epochs, trainer.steps) == expected


def test_what_is_left_unset():
    config = job()
    check_rollout(config, 8)
    assert (config.rollout.tensor_parallel, config.trainer.save_every) == (2, 0)
    check_rollout(config, 1)
    assert config.rollout.tensor_parallel == 1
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
    summaries = [replace(summary, reward=summary.score.value) for summary in summaries]
    algorithm = job("algorithm.adv_estimator=reinforce_plus_plus_baseline").resolved_algorithm
    estimator = AdvantageEstimator(None, algorithm, lambda summary: True, ())
    found = estimator.from_rewards(summaries).advantages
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
