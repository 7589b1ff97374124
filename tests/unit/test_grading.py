"""These tests follow a group from its scores to its advantages, with failures and cut episodes."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch

from megarl.algorithms import find_algorithm
from megarl.algorithms.estimator import AdvantageEstimator
from megarl.config import load_config
from megarl.types import Batch, Episode, EpisodeSummary, Score, Sequence, SequenceInfo, by_group
from megarl.utils.errors import UserError

LIMIT = 20
ONE_RANK = SimpleNamespace(
    world=SimpleNamespace(dispatching=contextlib.nullcontext), collect=lambda result: [result]
)


def episode(score, length=4, finish="stop"):
    sequence = Sequence([7] * (length + 1), [0] + [1] * length, versions=[-1] + [0] * length)
    return Episode([sequence], finish, score)


def scored(value, length=4, finish="stop", **extras):
    return episode(Score(value, extras), length, finish)


def failed(so_far=0.0, length=4):
    return episode(Score(None, failure="it raised", so_far=so_far), length, "failure")


def cut(so_far=0.0, length=LIMIT):
    return episode(Score(None, is_cut=True, so_far=so_far), length, "length")


def inapplicable(length=4):
    return episode(Score(None, applies=False), length)


def grader(keys="", limit=LIMIT):
    config = load_config(None, keys.split())
    return find_algorithm(config.algorithm.name).grader(config, limit)


PENALTY = "algorithm.overlong_penalty=2 algorithm.overlong_buffer=10"


@pytest.mark.parametrize(
    ("keys", "group", "expected"),
    [
        ("", [scored(-2), scored(-2), failed()], [-2, -2, -2]),
        ("", [scored(3), scored(3), failed(so_far=-9)], [3, 3, 3]),
        ("", [scored(1), scored(-1), cut(0.5)], [1, -1, -1]),
        ("", [scored(1), cut(-0.25), failed()], [1, -0.25, -0.25]),
        ("", [cut(0), cut(-0.5), cut(-0.25)], [-0.5, -0.5, -0.5]),
        ("", [scored(2), scored(2), failed(length=0), cut(-5, length=0)], [2, 2, None, None]),
        ("", [failed(), failed()], [None, None]),
        ("", [cut(1)], [None]),
        ("", [cut(1), inapplicable(), failed(length=0)], [None, None, None]),
        ("", [scored(-1), inapplicable()], [-1, None]),
        ("", [scored(1), scored(0.5, LIMIT, "length")], [1, 0.5]),
        (PENALTY, [scored(1, 15), scored(1, 5), failed(length=1)], [0, 1, 0]),
        (PENALTY, [scored(1), scored(1), failed(length=LIMIT)], [1, 1, 1]),
        (PENALTY, [scored(1), cut(1), failed()], [1, -1, -1]),
        ("reward.unscored=mask", [scored(1), cut(), failed()], [1, None, None]),
        (
            "reward.unscored=sum",
            [scored(-1), cut(0.5), failed(2), failed(0, 0)],
            [-1, 0.5, 2, None],
        ),
        (f"reward.unscored=-3 {PENALTY}", [scored(1), cut(), failed()], [1, -5, -3]),
        ("reward.unscored=0", [failed(), inapplicable()], [0, None]),
    ],
)
def test_the_rewards_of_a_group(keys, group, expected):
    assert grader(keys)(group)
    assert [each.reward for each in group] == expected


@pytest.mark.parametrize(
    ("keys", "limit", "expected"),
    [
        ("", 100, [1, 1, 1, 1]),
        ("algorithm.name=dapo", 100, [1, 1, 0.5, 0]),
        ("algorithm.name=dapo", 200, [1, 1, 1, 1]),
        ("algorithm.overlong_penalty=2 algorithm.overlong_buffer=40", 100, [1, 0, -0.5, -1]),
    ],
)
def test_the_overlong_penalty_follows_the_tasks_limit(keys, limit, expected):
    group = [scored(1.0, length) for length in (10, 80, 90, 100)]
    grader(keys, limit)(group)
    assert [each.reward for each in group] == pytest.approx(expected)


def test_a_buffer_beyond_the_limit_is_refused():
    with pytest.raises(UserError, match="overlong_buffer is more than the response limit, 9"):
        grader(PENALTY, limit=9)


@pytest.mark.parametrize(
    ("keys", "group", "is_kept"),
    [
        ("", [scored(-1), scored(-1), failed()], False),
        ("", [scored(1), scored(1), failed(-1)], False),
        ("", [scored(1), scored(1, 19)], False),
        ("", [scored(1), cut(0)], True),
        ("", [cut(1), cut(0)], False),
        ("", [scored(1), inapplicable(), failed(length=0)], False),
        ("reward.unscored=mask", [scored(1), cut(0)], False),
        ("reward.unscored=-1", [scored(1), failed()], True),
        ("algorithm.filter_metric=reward", [scored(1), scored(1, 19)], True),
        ("algorithm.filter_metric=acc", [scored(1), scored(0)], True),
        ("algorithm.filter_metric=acc", [scored(1, acc=0), scored(0, acc=0), failed()], False),
        ("algorithm.filter_metric=won", [scored(1, won=1), scored(2, won=1), failed()], False),
        ("algorithm.filter_metric=won", [scored(1, won=1), cut()], True),
        ("algorithm.filter_metric=won", [scored(1, won=1), scored(1, finish="turns")], True),
        ("algorithm.filter_metric=won", [cut(), scored(1, finish="turns"), failed()], False),
        ("algorithm.mask_truncated=true", [scored(s, finish="length") for s in (0, 1)], False),
        ("algorithm.mask_truncated=true", [scored(0, finish="length"), scored(1)], True),
    ],
)
def test_the_filter(keys, group, is_kept):
    assert grader(f"algorithm.name=dapo {keys}")(group) == is_kept


def test_a_filter_metric_that_no_reward_gives_is_refused():
    with pytest.raises(UserError, match=r"filter_metric=wno, but a sample has only: .*won"):
        grader("algorithm.name=dapo algorithm.filter_metric=wno")([scored(1, won=1), cut()])


def train_on(config, groups, function=None):
    """Grade and estimate as a step does, with made-up log-probs and values for each token."""
    kind = find_algorithm(config.algorithm.name)
    grade = kind.grader(config, LIMIT)
    summaries = []
    for number, group in enumerate(groups):
        grade(group)
        summaries += [EpisodeSummary.of((number, i), e, 0, 0) for i, e in enumerate(group)]
    settings = config.resolved_algorithm
    is_trained = kind.is_trained.__get__(
        SimpleNamespace(settings=settings, _needs=kind.needs(config))
    )
    trained = list(filter(is_trained, summaries))
    shard = [
        SequenceInfo(0, i, s.length, s.sampled, episode_id=s.id) for i, s in enumerate(trained)
    ]
    batch = Batch([shard], 0, 1, 1, inputs={"loss_mask": []})
    for name in ["old_logprobs", "ref_logprobs", *(["values"] if settings.has_critic else [])]:
        batch.fields[name] = [
            torch.randn(s.sampled, generator=torch.Generator().manual_seed(seed_of(name, s)))
            for s in trained
        ]
    estimator = AdvantageEstimator(ONE_RANK, settings, is_trained, ["default"], function)
    result = estimator.from_rewards(summaries)
    estimator.add_to([batch] if trained else [], summaries, result)
    by_token = dict(zip((s.id for s in trained), batch.fields.get("advantages", []), strict=True))
    return summaries, result, by_token


def seed_of(name, summary):
    return sum(name.encode()) * 10_000 + summary.group * 100 + summary.index


def random_group(rng, n):
    offset = rng.choice([-5, 0, 5])  # so that whitening over the step favours whole groups
    makers = [
        lambda: scored(offset + rng.choice([0, 0, 1, rng.random()]), rng.randint(1, LIMIT)),
        lambda: failed(rng.choice([0, 9]), rng.randint(0, LIMIT)),
        lambda: cut(offset + rng.uniform(-2, 2), rng.choice([0, 3, LIMIT])),
        lambda: inapplicable(rng.randint(1, LIMIT)),
    ]
    weights = rng.choice([(6, 1, 1, 1), (1, 1, 1, 1), (0, 1, 3, 0)])
    return [make() for make in rng.choices(makers, weights, k=n)]


def for_brevity(rewards, lengths):
    return rewards - rewards.mean() - lengths


ADVANTAGES = ["grpo", "dr_grpo", "rloo", "reinforce_pp_baseline", "reinforce_pp", "gae", "mine"]
TERMS = [
    "",
    "algorithm.overlong_penalty=3 algorithm.gamma=0.8 algorithm.lam=0.7",
    "algorithm.kl_coef=0.5 algorithm.kl_in=reward algorithm.overlong_penalty=1",
    "algorithm.reward_kl_coef=0.5 algorithm.reward_kl_estimator=k3 algorithm.mask_truncated=true",
]


def config_of(advantage, keys=""):
    name = "mine.py:advantage" if advantage == "mine" else advantage
    return load_config(None, [f"algorithm.advantage={name}", *keys.split()])


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("advantage", ADVANTAGES)
def test_neither_a_failure_nor_a_cut_ever_gains(advantage, terms):
    config = config_of(advantage, terms)
    rng = random.Random(advantage + terms)
    checked = 0
    for _ in range(25):
        n = rng.choice([1, 2, 4, 6])
        groups = [random_group(rng, n) for _ in range(4)]
        summaries, result, by_token = train_on(
            config, groups, for_brevity if advantage == "mine" else None
        )
        for group in by_group(summaries):
            final = [s.id for s in group if s.score.value is not None and s.id in by_token]
            for summary in group:
                if not (summary.sampled and summary.score.applies):
                    assert summary.id not in by_token and summary.id not in result.rewards
                elif summary.score.value is None and summary.id in by_token:
                    checked += 1
                    ceiling = min([0, *(by_token[id].mean() for id in final)])
                    assert by_token[summary.id].max() <= ceiling + 1e-5
                    assert all(result.rewards[summary.id] <= result.rewards[id] for id in final)
        for id, advantages in by_token.items():
            assert result.advantages[id] == pytest.approx(advantages.mean().item(), abs=1e-5)
    assert checked > 15


@pytest.mark.parametrize("advantage", ADVANTAGES[:5])
def test_a_failure_among_equal_scores_gives_no_gradient(advantage):
    group = [scored(-1, 3), scored(-1, 9), failed(length=2), scored(-1, 5), failed(length=0)]
    _, _, by_token = train_on(config_of(advantage), [group])
    assert len(by_token) == 4 and not torch.cat(list(by_token.values())).any()


@pytest.mark.parametrize("advantage", ADVANTAGES)
def test_masked_episodes_leave_the_others_advantages_as_they_were(advantage):
    def standardized(rewards, lengths):
        return (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)

    config = config_of(advantage, "reward.unscored=mask")
    function = standardized if advantage == "mine" else None
    plain = [[scored(-3, 2), scored(-1, 7)], [scored(5, 3), scored(6, 1), scored(9, 6)]]
    _, expected, _ = train_on(config, plain, function)
    padded = [[*plain[0], inapplicable(), cut()], [*plain[1], failed()], [inapplicable()] * 4]
    _, found, _ = train_on(config, padded, function)
    assert found.advantages == expected.advantages and any(expected.advantages.values())


def test_a_truncated_answer_leaves_the_loss_but_stays_in_the_baseline():
    group = [scored(1), scored(1), scored(1), scored(0, LIMIT, "length")]
    _, result, by_token = train_on(config_of("dr_grpo", "algorithm.mask_truncated=true"), [group])
    assert result.advantages == {(0, 0): 0.25, (0, 1): 0.25, (0, 2): 0.25}
    assert (0, 3) not in by_token
