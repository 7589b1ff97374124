"""The faster sampler and norms of the engine on a CPU, against what they stand in for."""

import torch
from scipy import stats

VOCABULARY = 1000  # which ends inside a block


def generators(count, first=0):
    return {row: torch.Generator().manual_seed(first + row) for row in range(count)}


def draw(world, logits, count, first=0, top_k=None):
    from megarl.compat import vllm_cpu

    k = top_k and torch.full((count,), top_k)
    tokens, logprobs = vllm_cpu.sample(logits.repeat(count, 1), generators(count, first), k, None)
    return tokens, logprobs[0].clone()


def test_the_sampler_draws_from_the_softmax(ranks):
    logits = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[256:512] -= 1
    for top_k in (None, 3):
        ((tokens, logprobs),) = ranks(1).run(draw, logits, 30_000, 0, top_k)
        kept = logits.topk(top_k or VOCABULARY).indices
        expected = logits[kept].double().softmax(dim=0)
        torch.testing.assert_close(logprobs[kept], expected.log().float())
        counts = tokens.bincount(minlength=VOCABULARY)[kept]
        assert counts.sum() == len(tokens)
        assert stats.chisquare(counts, expected * len(tokens)).pvalue > 0.001


def test_a_sample_follows_its_own_seed_and_not_the_last_bits_of_the_logits(ranks):
    logits, noise = torch.randn(2, 50_000, generator=torch.Generator().manual_seed(0))
    ((tokens, _),) = ranks(1).run(draw, logits, 200)
    ((later, _),) = ranks(1).run(draw, logits + 1e-5 * noise, 150, 50)
    assert tokens[50:].equal(later)


def compare_norms(world):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.layernorm import RMSNorm

    from megarl.compat import vllm_cpu

    torch.manual_seed(0)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
        with set_current_vllm_config(VllmConfig()):
            norm = RMSNorm(64, dtype=dtype).requires_grad_(False)
        norm.weight.normal_()
        x, residual = torch.randn(2, 5, 3, 64, dtype=dtype)
        for inputs in ((x,), (x[:, :2],), (x, residual), (x, residual.float())):
            expected = norm.forward_native(*(each.clone() for each in inputs))
            found = vllm_cpu.rms_norm(norm, *inputs)
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_the_norm_kernel_equals_vllms_layer(ranks):
    ranks(1).run(compare_norms)
