"""The gated delta rule on a prefix tree, against transformers' recurrence token by token.

tests/gpu/test_trainer.py makes the same comparison with flash-linear-attention's kernel.
"""

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from megarl.training.mixers import delta_rule
from megarl.training.packing import Layout, Segment

# A tree of three levels, a lone sequence of exactly one chunk, and a fork after a chunk's end.
SEGMENTS = [Segment(0, 0, 5), Segment(0, 5, 2, 0), Segment(0, 7, 1, 1), Segment(1, 7, 70, 1)]
SEGMENTS += [Segment(2, 5, 9, 0), Segment(2, 14, 3, 4), Segment(3, 0, 64)]
SEGMENTS += [Segment(4, 0, 66), Segment(4, 66, 3, 7)]


def errors_of_the_scan(device, dtype, dim):
    """Return the relative error of the output and of each input's gradient."""
    layout = Layout(SEGMENTS, device)
    generator = torch.manual_seed(0)
    query, key, value, upstream = torch.randn(4, layout.offsets[-1], 2, dim, generator=generator)
    decay, strength = torch.rand(2, layout.offsets[-1], 2, generator=generator)
    rounded = [tensor.to(dtype) for tensor in (query, F.normalize(key, dim=-1), value, strength)]
    rounded.insert(3, -0.1 * decay)

    exact = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in rounded]
    parts = []
    for number, segment in enumerate(SEGMENTS):
        history = [tensor[layout.history(number)][None] for tensor in exact]
        output, _ = torch_recurrent_gated_delta_rule(
            *history, initial_state=None, output_final_state=False
        )
        parts.append(output[0, -segment.length :])
    plain = torch.cat(parts)
    expected = [plain, *torch.autograd.grad(plain, exact, upstream)]

    inputs = [tensor.to(device).requires_grad_() for tensor in rounded]
    output = delta_rule.scan(layout, *inputs)
    found = [output, *torch.autograd.grad(output, inputs, upstream.to(output))]
    return [
        ((ours.cpu() - theirs).abs().max() / theirs.abs().max()).item()
        for ours, theirs in zip(found, expected, strict=True)
    ]


def test_the_state_starts_anew_and_forks_with_the_tree():
    assert max(errors_of_the_scan(torch.device("cpu"), torch.float32, 8)) < 1e-5


def test_the_scan_in_bfloat16():
    assert max(errors_of_the_scan(torch.device("cpu"), torch.bfloat16, 8)) < 0.01


def test_a_variable_length_kernel_gets_each_level_end_to_end():
    layout = Layout(SEGMENTS, torch.device("cpu"))
    passes, row_order = delta_rule._plan(layout, is_chunked=False)
    lengths = [level.cu_seqlens.diff().tolist() for level in passes]
    assert lengths == [[66, 64, 5], [9, 3, 2], [70, 3, 1]]
    assert [level.parents.tolist() for level in passes[1:]] == [[2, 0, 2], [2, 0, 2]]
    tokens = torch.cat([level.tokens for level in passes])
    assert tokens[row_order].tolist() == list(range(layout.offsets[-1]))
