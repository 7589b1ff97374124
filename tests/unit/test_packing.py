import weakref
from unittest import mock

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from megarl.training import attention, branch_keys
from megarl.training.logprobs import Vocabulary, log_probs_and_entropy
from megarl.training.packing import Layout, Segment
from tests.gpu import old_torch


def flash_by_its_documentation(
    q, k, v, cu_q, cu_k, max_q, max_k, *, window_size, scale, return_aux=None, enable_gqa=False
):
    left, right = window_size
    assert right == 0 and cu_q.dtype == cu_k.dtype == torch.int32
    assert enable_gqa or k.shape[1] == q.shape[1]
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    outputs = []
    sums = []
    for q0, q1, k0, k1 in zip(cu_q, cu_q[1:], cu_k, cu_k[1:], strict=False):
        keys, values = (t[k0:k1].repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1], keys) * scale
        diagonal = int((k1 - k0) - (q1 - q0))
        visible = torch.ones(q1 - q0, k1 - k0).tril(diagonal).bool()
        visible = visible if left == -1 else visible.triu(diagonal - left)
        scores = scores.masked_fill(~visible, -torch.inf)
        weights = scores.softmax(-1)
        sums.append(scores.detach().logsumexp(-1))
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return (torch.cat(outputs), torch.cat(sums, dim=1)) if return_aux else torch.cat(outputs)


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

    stand_in = mock.create_autospec(varlen_attn, side_effect=flash_by_its_documentation)
    kernel = stand_in if has_gqa else old_torch.with_gqa(stand_in)
    with mock.patch.object(attention, "varlen_attn", kernel):
        at_once = with_gradients(attention.attend_at_once)
    torch.testing.assert_close(at_once, with_gradients(attention.attend_by_block))
    assert ("enable_gqa" in stand_in.call_args.kwargs) == has_gqa


def test_no_copy_of_a_history_waits_for_the_backward_pass():
    source, index = torch.randn(3, 2, 4, requires_grad=True), torch.tensor([0, 1, 0, 2])
    with branch_keys.gathered_until_backward(index, source) as copies:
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
