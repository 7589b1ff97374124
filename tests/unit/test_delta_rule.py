"""The gated delta rule on a prefix tree, against transformers' recurrence token by token.

tests/distributed/test_kernels.py and tests/gpu/test_trainer.py make the same comparison with
flash-linear-attention's kernels.
"""

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from megarl.training.mixers import delta_rule
from megarl.training.packing import Layout, Segment

CPU = torch.device("cpu")
# A tree of three levels, a lone sequence of exactly one chunk, and a fork after a chunk's end.
SEGMENTS = [Segment(0, 0, 5), Segment(0, 5, 2, 0), Segment(0, 7, 1, 1), Segment(1, 7, 70, 1)]
SEGMENTS += [Segment(2, 5, 9, 0), Segment(2, 14, 3, 4), Segment(3, 0, 64)]
SEGMENTS += [Segment(4, 0, 66), Segment(4, 66, 3, 7)]


def problem(dtype, dim):
    """Return the inputs of a scan, and a gradient of its output."""
    tokens = sum(segment.length for segment in SEGMENTS)
    generator = torch.Generator().manual_seed(0)
    *qkv, upstream = torch.randn(4, tokens, 2, dim, generator=generator).to(dtype)
    decay, strength = torch.rand(2, tokens, 2, generator=generator)
    return [*qkv, -0.1 * decay, strength.to(dtype)], upstream


def scanned(scan, device, dtype, dim):
    """Return a scan's output and each input's gradient."""
    inputs, upstream = problem(dtype, dim)
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    output = scan(Layout(SEGMENTS, device), *inputs)
    gradients = torch.autograd.grad(output, inputs, upstream.to(device))
    return [tensor.detach().cpu() for tensor in (output, *gradients)]


def worst_error(found):
    """Compare the results of `scanned` with those of the recurrence in float32."""
    inputs, upstream = problem(found[0].dtype, found[0].shape[-1])
    exact = [tensor.float().requires_grad_() for tensor in inputs]
    layout = Layout(SEGMENTS, CPU)
    parts = []
    for number, segment in enumerate(SEGMENTS):
        history = [tensor[layout.history(number)][None] for tensor in exact]
        output, _ = torch_recurrent_gated_delta_rule(
            *history, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=True
        )
        parts.append(output[0, -segment.length :])
    plain = torch.cat(parts)
    expected = [plain, *torch.autograd.grad(plain, exact, upstream.float())]
    pairs = zip(found, expected, strict=True)
    return max(((ours - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in pairs)


def test_the_state_starts_anew_and_forks_with_the_tree():
    assert worst_error(scanned(delta_rule.scan, CPU, torch.float32, 8)) < 1e-5


def test_the_scan_in_bfloat16():
    assert worst_error(scanned(delta_rule.scan, CPU, torch.bfloat16, 8)) < 0.01
