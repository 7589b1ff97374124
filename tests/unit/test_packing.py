import weakref
from unittest import mock

import pytest
import torch
from torch.nn.attention import varlen

from megarl.training import attention, branch_keys
from megarl.training.logprobs import Vocabulary, log_probs_and_entropy
from megarl.training.packing import Layout, Segment
from tests.gpu import old_torch
from tests.support import cuda_operators  # noqa: F401


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(("window", "has_gqa"), [(None, True), (3, True), (None, False)])
def test_the_gpu_attention_call_describes_the_same_attention(
    monkeypatch, window, has_gqa, has_sinks
):
    monkeypatch.setattr(branch_keys, "_BLOCK_TOKENS", 4)
    segments = [Segment(0, 0, 3), Segment(0, 3, 2, 0), Segment(0, 5, 1, 1), Segment(1, 5, 2, 1)]
    segments += [Segment(2, 3, 1, 0), Segment(3, 0, 1), Segment(4, 0, 5), Segment(None, 0, 1)]
    layout = Layout(segments, torch.device("cpu"))
    tensors = [torch.randn(16, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks = [torch.randn(4, requires_grad=True)] if has_sinks else []
    weights = torch.randn(16, 4, 8)

    def with_gradients(kernel):
        output = kernel(*tensors, layout, window, 0.2, *sinks)
        return output, torch.autograd.grad(output, tensors + sinks, weights)

    if not has_gqa:
        monkeypatch.setattr(varlen, "varlen_attn", old_torch.with_gqa(varlen.varlen_attn))
    at_once = with_gradients(attention.attend_at_once)
    torch.testing.assert_close(at_once, with_gradients(attention.attend_by_block))


def test_no_copy_of_a_history_waits_for_the_backward_pass():
    source, index = torch.randn(3, 2, 4, requires_grad=True), torch.tensor([0, 0, 1, 0, 2])
    layout = Layout([Segment(0, 0, 1), Segment(0, 1, 1, 0), Segment(1, 1, 1, 0)], source.device)
    with branch_keys.with_histories(layout, source) as copies:
        loss, storage = copies[0].square().sum(), weakref.ref(copies[0].untyped_storage())
    del copies
    assert storage() is None
    torch.testing.assert_close(
        *(torch.autograd.grad(each, source) for each in (loss, source[index].square().sum()))
    )


@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_chunks_change_neither_values_nor_gradients(chunk):
    hidden, weight = (torch.randn(shape, requires_grad=True) for shape in [(9, 6), (12, 6)])
    targets, mix = torch.randint(11, (9,)), torch.randn(2, 9)
    vocabulary = Vocabulary(0, 11, mock.Mock(size=lambda: 1))
    ours = torch.stack(log_probs_and_entropy(hidden, weight, targets, vocabulary, 0.7, chunk, 2))
    plain = torch.distributions.Categorical(logits=hidden @ weight[:11].T / 0.7)
    expected = torch.stack([plain.log_prob(targets), plain.entropy()])
    torch.testing.assert_close(ours, expected)
    alone, _ = log_probs_and_entropy(hidden, weight, targets, vocabulary, 0.7, chunk, 2)
    for pair, by in (((ours, expected), mix), ((alone, expected[0]), mix[0])):
        gradients = [torch.autograd.grad(v, (hidden, weight), by, retain_graph=True) for v in pair]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
