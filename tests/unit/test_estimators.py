"""These tests check each estimator and loss on an example that can be worked out on paper."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.estimator import AdvantageEstimator
from megarl.config import AlgorithmConfig, load_config
from megarl.formulas import custom, objectives
from megarl.formulas.advantages import gae
from megarl.formulas.importance_sampling import importance_weights
from megarl.utils.errors import UserError
from tests.support.batches import summary

LENGTHS = torch.tensor([2, 1])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [1.5, -0.5, -0.5, -0.5]),  # the mean is 2, and so is the deviation
        ("dr_grpo", [3, -1, -1, -1]),
        ("rloo", [5 - 1, 1 - 7 / 3, 1 - 7 / 3, 1 - 7 / 3]),
    ],
)
def test_groups_are_found_by_id_and_a_constant_one_gives_exactly_zero(name, expected):
    scores = {7: [0.35] * 4, 2: [5.0, 1.0, 1.0, 1.0]}
    rows = [replace(summary(g, i), reward=scores[g][i]) for i in (2, 0, 3, 1) for g in scores]
    algorithm = load_config(None, [f"algorithm.name={name}"]).algorithm
    estimator = AdvantageEstimator(None, algorithm, lambda summary: True, ())
    advantages = estimator.from_rewards(rows).advantages
    assert [advantages[7, i] for i in range(4)] == [0, 0, 0, 0]
    assert [advantages[2, i] for i in range(4)] == pytest.approx(expected, rel=1e-6)


def test_gae_and_the_return_to_go():
    rewards = torch.tensor([0.0, -1, 4])
    values = torch.tensor([1.0, 2, 3])
    # The errors are 0, -1.5 and 1, and each counts 0.4 for the token before it.
    assert gae(rewards, values, 0.5, 0.8).tolist() == pytest.approx([-0.44, -1.1, 1])
    assert gae(rewards, torch.zeros(3), 0.5, 1).tolist() == [0.5, 1, 4]


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=40), st.floats(0, 1))
def test_the_scan_equals_the_sum(rewards, gamma):
    sums = [sum(r * gamma**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    tensor = torch.tensor(rewards, dtype=torch.float64)
    assert gae(tensor, torch.zeros_like(tensor), gamma, 1).tolist() == pytest.approx(sums, abs=1e-9)


def evaluate(name, ratios, advantages, **clips):
    """Return an objective's losses, where they were clipped, and their gradient."""
    old = torch.full([len(ratios)], -3.0)
    new = (old + torch.tensor(ratios).log()).requires_grad_()
    loss, clipped = objectives.OBJECTIVES[name](
        new, old, torch.tensor(advantages), LENGTHS, AlgorithmConfig(**clips)
    )
    return loss.tolist(), clipped.tolist(), torch.autograd.grad(loss.sum(), new)[0].tolist()


def test_the_clipped_loss():
    ratios = [1.0, 1.5, 0.5, 0.5, 2.0, 9.0]
    advantages = [2.0, 1, 1, -1, -1, -1]
    loss, clipped, gradient = evaluate("clipped", ratios, advantages, clip_low=0.1, clip_high=0.28)
    assert loss == pytest.approx([-2, -1.28, -0.5, 0.9, 2, 3])
    assert clipped == [False, True, False, True, False, False]
    assert gradient == pytest.approx([-2, 0, -0.5, 0, 2, 0])


def test_gspo():
    # The first sample's ratio is the root of 4 x 0.3025.
    loss, clipped, gradient = evaluate("gspo", [4, 0.3025, 1.5], [2.0, 2, 1])
    assert loss == pytest.approx([-2.2, -2.2, -1.2])
    assert clipped == [False, False, True]
    assert gradient == pytest.approx([-2.2, -2.2, 0])


def test_cispo_keeps_the_gradient_of_a_clipped_token():
    loss, clipped, gradient = evaluate("cispo", [1.0, math.e, 0.5], [2.0, 2, -1])
    assert loss == pytest.approx([6, 4.8, 0.8 * (-3 - math.log(2))])
    assert clipped == [False, True, True]
    assert gradient == pytest.approx([-2, -2.4, 0.8])


def test_the_value_loss():
    new = torch.tensor([0.25, 2.0, 2.0], requires_grad=True)
    loss, clipped = objectives.value_loss(new, torch.zeros(3), torch.tensor([1.0, 3, -1]), 0.5)
    assert loss.tolist() == [0.75**2 / 2, 2.5**2 / 2, 3**2 / 2]
    assert clipped.tolist() == [False, True, False]
    assert torch.autograd.grad(loss.sum(), new)[0].tolist() == [-0.75, 0, 3]


@pytest.mark.parametrize(("name", "expected"), [("k1", 2), ("k2", 2), ("k3", math.exp(-2) + 1)])
def test_the_kl_estimators(name, expected):
    found = objectives.kl(torch.tensor([-1.0, -1]), torch.tensor([-3.0, -1]), name)
    assert found.tolist() == pytest.approx([expected, 0])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("token", [2, 0.4, 0.25]),
        ("sequence", [1.6, 1.6, 0.25]),
        ("token_mask", [0, 0.4, 0]),
        ("sequence_mask", [1.6, 1.6, 0]),
    ],
)
def test_the_corrections(kind, expected):
    old = torch.tensor([4, 0.4, 0.25]).log()
    weights = importance_weights(old, torch.zeros(3), LENGTHS, kind, floor=0.3, cap=2.0)
    assert weights.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards, lengths: rewards.mean(1), r"shape \(1, 2\), not \(1,\)"),
        (lambda rewards, lengths: None, "not NoneType"),
        (lambda rewards, lengths: rewards / 0, "is not finite"),
    ],
)
def test_a_users_advantage_is_checked(function, message):
    with pytest.raises(UserError, match=message):
        custom.advantages(function, [[0.0, 1.0]], [[3, 4]])


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.mean, r"shape \(3,\), not \(\)"), (torch.detach, "no gradient")],
)
def test_a_users_loss_is_checked(function, message):
    new = torch.zeros(3, requires_grad=True)
    with pytest.raises(UserError, match=message):
        custom.objective(lambda log_probs, **_: function(log_probs))(new, new, new, LENGTHS, None)
