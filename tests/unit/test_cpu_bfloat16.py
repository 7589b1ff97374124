"""The CPU's bfloat16 attention and norm, against torch and autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

from megarl.training import cpu_attention, fused

SCALE = 0.3


def sdpa(query, key, value, mask):
    heads = (each.transpose(0, 1) for each in (query, key, value))
    output = F.scaled_dot_product_attention(*heads, mask, scale=SCALE, enable_gqa=True)
    return output.transpose(0, 1)


@pytest.mark.parametrize(
    ("queries", "keys", "has_mask"), [(1, 1, False), (300, 300, False), (140, 177, True)]
)
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_the_output_and_its_gradients_are_right_to_a_rounding(queries, keys, has_mask, groups):
    torch.manual_seed(0)
    # Scores of up to 40 would be off by an eighth in bfloat16, and the result by several percent.
    query = (6 * torch.randn(queries, 6, 32)).bfloat16().requires_grad_()
    key, value = torch.randn(keys, 2, groups, 32).bfloat16().requires_grad_().unbind(1)
    is_hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    if has_mask:
        is_hidden[50:, 20:70] = True
    mask = torch.zeros(queries, keys).masked_fill(is_hidden, -torch.inf).bfloat16()
    grad = torch.randn_like(query)
    precision = torch.backends.mkldnn.matmul.fp32_precision

    inputs = (query, key, value)
    output = cpu_attention.attend(*inputs, mask if has_mask else None, SCALE)
    exact = sdpa(*(each.double() for each in (*inputs, mask)))
    found = (output, *torch.autograd.grad(output, inputs, grad))
    expected = (exact, *torch.autograd.grad(exact, inputs, grad.double()))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 0.005 * theirs.norm() + 1e-9
    assert torch.backends.mkldnn.matmul.fp32_precision == precision


def test_the_norm_in_bfloat16_rounds_only_its_results():
    torch.manual_seed(0)
    hidden = torch.randn(200, 1, 64).bfloat16().requires_grad_()
    weight = torch.randn(64).bfloat16().requires_grad_()
    grad = torch.randn_like(hidden)
    output = fused.RmsNorm.apply(hidden, weight, 1e-5)
    exact = F.rms_norm(hidden.double(), [64], weight.double(), 1e-5)
    found = (output, *torch.autograd.grad(output, (hidden, weight), grad))
    expected = (exact, *torch.autograd.grad(exact, (hidden, weight), grad.double()))
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs.bfloat16())
