"""These tests cover the registry of algorithms, mini-batches, metrics and the learning rate."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.algorithms import Algorithm, find_algorithm, register_algorithm
from megarl.algorithms.batches import split_for_updates
from megarl.algorithms.sft import SupervisedFineTuning
from megarl.config import ActorConfig, load_config
from megarl.formulas.importance_sampling import mismatch_metrics, record_mismatch
from megarl.formulas.lr_schedule import rate_factor
from megarl.utils.errors import UserError
from megarl.utils.statistics import MetricAccumulator, merge
from tests.support.batches import summary
from tests.support.worlds import ROOT


def test_a_config_is_loaded_and_checked_without_torch():
    code = (
        "import sys\n"
        "from megarl.config import load_config\n"
        "from megarl.config.algorithms import algorithms\n"
        "from megarl.config.checks import check_training, ineffective_keys\n"
        "for name in algorithms():\n"
        "    keys = ['model.path=m', 'data.train_files=d', f'algorithm.name={name}']\n"
        "    keys += ['algorithm.teacher=t'] if name == 'distill' else []\n"
        "    config = load_config(None, keys)\n"
        "    check_training(config, 1)\n"
        "    assert not ineffective_keys(config), name\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("name", "read", "unread"),
    [
        ("grpo", "algorithm.mask_truncated reward.unscored", "algorithm.beta algorithm.kwargs"),
        ("dpo", "algorithm.beta actor.lr", "algorithm.kl_coef algorithm.aggregation rollout.n"),
        ("sft", "algorithm.aggregation", "algorithm.beta reward.function algorithm.mask_truncated"),
        ("distill", "algorithm.clip_low rollout.top_p", "reward.unscored algorithm.advantage"),
    ],
)
def test_each_algorithm_knows_the_keys_that_it_reads(name, read, unread):
    config = load_config(None, [f"algorithm.name={name}"])
    keys = read.split() + unread.split()
    assert [key for key in keys if find_algorithm(name).reads(config, key)] == read.split()


@pytest.mark.parametrize(
    ("name", "algorithm", "message"),
    [
        ("grpo", SupervisedFineTuning, "grpo is a built-in algorithm"),
        ("mine", print, "must be a subclass of megarl.Algorithm"),
        ("mine", Algorithm, "must define step"),
    ],
)
def test_a_wrong_registration_is_refused(name, algorithm, message):
    with pytest.raises(UserError, match=message):
        register_algorithm(name, algorithm)


def test_every_mini_batch_has_each_tasks_share():
    # The ids of a task with three times the weight run three times as far.
    ids = {"math": range(0, 24, 2), "game": range(1, 9, 2)}
    summaries = [
        replace(summary(group, index), task=task)
        for task, groups in ids.items()
        for group in groups
        for index in range(2)
    ]
    parts = split_for_updates(summaries, 4)
    assert [Counter(s.task for s in part) for part in parts] == [{"math": 6, "game": 2}] * 4
    assert sorted(s.id for part in parts for s in part) == sorted(s.id for s in summaries)


def test_the_mini_batches_of_one_task_go_from_the_oldest_group_to_the_newest():
    parts = split_for_updates([summary(group, 0) for group in (9, 2, 4, 3, 11)], 2)
    assert [[s.group for s in part] for part in parts] == [[2, 3], [4, 9], [11]]


def test_mismatch_metrics_merge_exactly_over_parts():
    rng = np.random.default_rng(0)
    old, mu = -rng.exponential(size=(2, 50))
    fresh = np.arange(50) % 3 == 0
    diff = np.abs(np.exp(old) - np.exp(mu))
    gap = old - mu
    weights = np.minimum(np.exp(gap), 2)
    parts = []
    for part in (slice(0, 7), slice(7, 7), slice(7, 50)):
        tensors = [torch.tensor(values[part]) for values in (old, mu, fresh)]
        metrics = MetricAccumulator()
        record_mismatch(metrics, *tensors)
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
