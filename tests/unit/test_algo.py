import numpy as np
import pytest
import torch

from megarl.config import ActorConfig, load_config
from megarl.formulas.advantages import shaped_rewards
from megarl.formulas.importance_sampling import mismatch_metrics, record_mismatch
from megarl.formulas.lr_schedule import rate_factor
from megarl.utils.statistics import MetricAccumulator, merge
from tests.support.batches import summary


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


def test_mismatch_metrics_merge_exactly_over_parts():
    rng = np.random.default_rng(0)
    old, mu = -rng.exponential(size=(2, 50))
    fresh, diff, gap = np.arange(50) % 3 == 0, np.abs(np.exp(old) - np.exp(mu)), old - mu
    weights = np.minimum(np.exp(gap), 2)
    parts = []
    for part in (slice(0, 7), slice(7, 7), slice(7, 50)):
        tensors = [torch.tensor(values[part]) for values in (old, mu, fresh)]
        record_mismatch(metrics := MetricAccumulator(), *tensors)
        metrics.add(importance_weight=torch.tensor(weights[part]))
        parts.append(metrics.read())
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
    actor = ActorConfig(warmup_steps=2, lr_schedule=schedule)
    assert [rate_factor(actor, step, 5) for step in range(1, 6)] == pytest.approx(expected)
