"""Tokens to their experts' rows and back, against Megatron's functions and exact sums."""

import pytest
import torch
from megatron.core.transformer.moe import moe_utils

from megarl.training.dispatch import Permutation, permute, unpermute

TOKENS, EXPERTS, COPIES, HIDDEN = 33, 16, 8, 24


@pytest.fixture
def experts():
    scores = torch.rand(TOKENS, EXPERTS, generator=torch.manual_seed(0))
    return scores.topk(COPIES).indices


def routing_map_of(experts):
    return torch.zeros(TOKENS, EXPERTS, dtype=torch.bool).scatter(1, experts, True)


def test_the_rows_are_in_megatrons_order(experts):
    tokens = torch.randn(TOKENS, HIDDEN)
    expected, *_ = moe_utils.permute(tokens, routing_map_of(experts), None, TOKENS * COPIES)
    assert torch.equal(permute(tokens, Permutation.by_expert(experts)), expected)


def test_a_tokens_rows_and_gradients_are_rounded_once(experts):
    permutation = Permutation.by_expert(experts)
    # These sums are exact in float32, and not in bfloat16.
    rows = torch.randint(-255, 256, (TOKENS * COPIES, HIDDEN)).bfloat16()
    exact = torch.zeros(TOKENS, HIDDEN).index_add(0, permutation.sources, rows.float())
    assert torch.equal(unpermute(rows, permutation), exact.bfloat16())

    tokens = torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
    permute(tokens, permutation).backward(rows)
    assert torch.equal(tokens.grad, exact.bfloat16())

    one_by_one = sum(rows[places] for places in permutation.places.T)
    assert not torch.equal(one_by_one, exact.bfloat16())
