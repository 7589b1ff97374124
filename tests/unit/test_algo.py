import math
import random

import numpy as np
import pytest
import torch

from megarl.algo.advantages import group_advantages, shaped_rewards
from megarl.algo.corrections import compare, mismatch_metrics, token_weights
from megarl.algo.losses import clipped_loss
from megarl.algo.schedule import learning_rate
from megarl.algo.tally import merge, tally
from megarl.config import ActorConfig, AlgorithmConfig, load_config
from tests.support.batches import summary


def test_groups_are_found_by_id_and_a_constant_one_gives_exactly_zero():
    scores = {7: [0.35, 0.35, 0.35], 2: [1.0, 0.0, 0.0]}
    rewards = {(g, i): score for g in scores for i, score in enumerate(scores[g])}
    rows = [summary(*key) for key in rewards]
    random.Random(1).shuffle(rows)
    advantages = group_advantages(rows, rewards)
    assert [advantages[7, i] for i in range(3)] == [0, 0, 0]
    scale = math.sqrt(1 / 3) + 1e-6
    assert [advantages[2, i] * scale for i in range(3)] == pytest.approx([2 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], [1, 1, 1, 1]),
        (["algorithm.name=dapo"], [1, 1, 0.5, 0]),
        (["algorithm.overlong_penalty=2", "algorithm.overlong_buffer=40"], [1, 0, -0.5, -1]),
    ],
)
def test_overlong_penalty(overrides, expected):
    rows = [summary(0, i, sampled=n, score=1.0) for i, n in enumerate([10, 80, 90, 100])]
    rewards = shaped_rewards(rows, load_config(None, overrides).algorithm, response_limit=100)
    assert list(rewards.values()) == pytest.approx(expected)


def test_the_clipped_loss_on_a_worked_example():
    ratio = torch.tensor([1.0, 1.5, 0.5, 0.5, 2.0, 9.0], requires_grad=True)
    advantages = torch.tensor([2.0, 1.0, 1.0, -1.0, -1.0, -1.0])
    loss, clipped = clipped_loss(ratio, advantages, AlgorithmConfig(clip_low=0.1, clip_high=0.28))
    assert loss.tolist() == pytest.approx([-2, -1.28, -0.5, 0.9, 2, 3])
    assert clipped.tolist() == [False, True, False, True, False, False]
    assert torch.autograd.grad(loss.sum(), ratio)[0].tolist() == [-2, 0, -1, 0, 1, 0]


def test_mismatch_metrics_merge_exactly_over_parts():
    rng = np.random.default_rng(0)
    old, mu = -rng.exponential(size=(2, 50))
    fresh, diff, gap = np.arange(50) % 3 == 0, np.abs(np.exp(old) - np.exp(mu)), old - mu
    weights = np.minimum(np.exp(gap), 2)
    parts = []
    for part in (slice(0, 7), slice(7, 7), slice(7, 50)):
        tensors = [torch.tensor(values[part]) for values in (old, mu, fresh)]
        parts.append(compare(*tensors) | tally(importance_weight=token_weights(*tensors[:2], 2)))
    assert mismatch_metrics(merge(parts)) == pytest.approx(
        {
            "training/rollout_probs_diff_max": diff.max(),
            "training/rollout_probs_diff_mean": diff.mean(),
            "training/rollout_probs_diff_std": diff.std(ddof=1),
            "training/rollout_actor_probs_pearson_corr": np.corrcoef(np.exp([old, mu]))[0, 1],
            "training/fresh_probs_diff_max": diff[fresh].max(),
            "training/fresh_probs_diff_mean": diff[fresh].mean(),
            "rollout_corr/kl": -gap.mean(),
            "rollout_corr/k3_kl": (np.exp(gap) - gap - 1).mean(),
            "rollout_corr/rollout_is_mean": weights.mean(),
            "rollout_corr/rollout_is_max": 2,
            "rollout_corr/rollout_is_eff_sample_size": weights.mean() ** 2 / (weights**2).mean(),
        }
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_learning_rate(schedule, expected):
    actor = ActorConfig(lr=1.0, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(actor, step, 5) for step in range(1, 6)] == pytest.approx(expected)
