"""Top-k and top-p in the trainer, against a plain truncation, autograd and vLLM's sampler."""

import itertools

import pytest
import torch
import torch.distributed as dist

from megarl.distributed import device
from megarl.training.logprobs import Vocabulary, log_probs_and_entropy
from megarl.training.nucleus import Truncation
from tests.support import oracle

SIZE = 301
TOKENS = 70
TEMPERATURE = 0.7
TRUNCATIONS = [
    (0, 0.9),
    (0, 0.05),
    (7, 1.0),
    (40, 0.7),
    (5, 0.9),
    (1, 1.0),
    (200, 0.99),
    (999, 1.0),
]
CASES = list(itertools.product(TRUNCATIONS, [0, 0.3]))  # with the entropy's coefficient
MERGED = (3, 150, 151, 300)  # on both sides of the border between two shards


def problem(dtype):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(TOKENS, 8, generator=generator)
    weight = torch.randn(SIZE, 8, generator=generator)
    if dtype == torch.bfloat16:
        # Logits near 16, as a real model's are, where bfloat16 has steps of 1/8 and many tie. These
        # coarse values have exact products, so that no order of summing rounds them otherwise.
        hidden = (4 * hidden).round() / 16
        weight = (4 * weight).round() / 4
        hidden[:, 0] = 4
        weight[:, 0] = 4
    ranked = (hidden @ weight.T).topk(12).indices
    targets = ranked[range(TOKENS), torch.arange(TOKENS) % 12]  # some lie outside the truncation
    hidden, weight = (t.to(device.current(), dtype).requires_grad_() for t in (hidden, weight))
    return hidden, weight, targets.to(device.current())


def on_shard(world, hidden, weight, targets, **softmax):
    rows = -(-SIZE // world.size)
    start = world.rank * rows
    shard = torch.nn.functional.pad(weight, (0, 0, 0, rows))[start : start + rows]
    vocabulary = Vocabulary(start, min(rows, SIZE - start), dist.group.WORLD, **softmax)
    return log_probs_and_entropy(hidden, shard, targets, vocabulary, TEMPERATURE, 64, 1)


def truncated(world, dtype, cap):
    results = []
    for truncation, entropy_coef in CASES:
        hidden, weight, targets = problem(dtype)
        values, entropy = on_shard(
            world, hidden, weight, targets, truncation=Truncation(*truncation), cap=cap
        )
        loss = values + entropy_coef * entropy if entropy_coef else values
        loss.sum().backward()
        results.append((values.detach(), entropy.detach(), hidden.grad, weight.grad))
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "cap"), [(1, None), (2, None), (2, 16.0)])
def test_log_probs_entropy_and_gradients_under_truncation(ranks, size, cap, dtype):
    check_truncation(ranks(size), dtype, cap)


def check_truncation(ranks, dtype, cap=None):
    by_case = zip(*ranks.run(truncated, dtype, cap), strict=True)
    for (truncation, entropy_coef), by_rank in zip(CASES, by_case, strict=True):
        hidden, weight, targets = problem(dtype)
        logits = hidden @ weight.T
        if cap:
            logits = torch.tanh(logits / cap) * cap
        logits = logits.float() / TEMPERATURE
        table = oracle.cut(logits, targets, *truncation).log_softmax(-1)
        values = table[range(TOKENS), targets]
        entropy = -(table.exp() * table).sum(-1)
        (values + entropy_coef * entropy).sum().backward()

        for found in by_rank:
            torch.testing.assert_close(found[:2], (values, entropy), atol=1e-4, rtol=1e-4)
        gradients = {
            "hidden": sum(found[2].float() for found in by_rank),
            "weight": sum(found[3].float() for found in by_rank),
        }
        expected = {"hidden": hidden.grad.float(), "weight": weight.grad.float()}
        bound = 1e-4 if dtype == torch.float32 else 0.03
        assert oracle.worst_relative_error(gradients, expected) < bound, truncation


@torch.no_grad()
def in_engine_and_trainer(world):
    """Return the log-probs that both give to the least likely token that the engine can sample."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    from megarl.compat import vllm_sampler

    vllm_sampler.keep_ties()
    hidden, weight, _ = problem(torch.bfloat16)
    pairs = []
    for top_k, top_p in TRUNCATIONS[:-1]:
        k = torch.full([TOKENS], top_k) if top_k else None
        p = torch.full([TOKENS], top_p) if top_p < 1 else None
        logits = apply_top_k_top_p((hidden @ weight.T).float() / TEMPERATURE, k, p)
        in_engine, targets = logits.log_softmax(-1).nan_to_num(neginf=torch.inf).min(-1)
        truncation = Truncation(top_k, top_p)
        in_trainer, _ = on_shard(world, hidden, weight, targets, truncation=truncation)
        pairs.append((in_engine, in_trainer))
    return pairs


def test_engine_and_trainer_truncate_alike_where_logits_tie(ranks):
    for in_engine, in_trainer in ranks(2).run(in_engine_and_trainer)[0]:
        torch.testing.assert_close(in_trainer, in_engine, atol=1e-4, rtol=0)


@torch.no_grad()
def merged(world, targets):
    hidden, weight, _ = problem(torch.float32)
    return on_shard(world, hidden, weight, targets.to(hidden.device), merged_tokens=MERGED)[0]


def test_merged_tokens_each_get_the_probability_of_all(ranks):
    check_merging(ranks(2))


def check_merging(ranks):
    targets = torch.tensor([*MERGED, 0, 152, 299] * (TOKENS // 7))
    hidden, weight, _ = problem(torch.float32)
    table = (hidden @ weight.T / TEMPERATURE).log_softmax(-1)
    table[:, MERGED] = table[:, MERGED].logsumexp(-1, keepdim=True)
    for found in ranks.run(merged, targets):
        torch.testing.assert_close(found, table[range(TOKENS), targets], atol=1e-4, rtol=0)
