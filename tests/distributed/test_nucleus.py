"""Top-k and top-p in the trainer, against a plain cut and autograd."""

import pytest
import torch
import torch.distributed as dist

from megarl.training.logprobs import Vocabulary, log_probs_and_entropy
from megarl.training.nucleus import Truncation
from tests.support import oracle

SIZE, CUTS = 301, [(0, 0.9), (0, 0.05), (7, 1.0), (40, 0.7), (1, 1.0), (200, 0.99), (999, 1.0)]


def problem():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 8, generator=generator) for rows in (70, SIZE))
    targets = (hidden @ weight.T).topk(12).indices[range(70), torch.arange(70) % 12]
    return hidden.requires_grad_(), weight.requires_grad_(), targets  # some lie outside a cut


def on_shards(world):
    results = []
    for cut in CUTS:
        for entropy_coef in (0, 0.3):
            hidden, weight, targets = problem()
            rows = -(-SIZE // world.size)
            start = world.rank * rows
            shard = torch.nn.functional.pad(weight, (0, 0, 0, rows))[start : start + rows]
            vocabulary = Vocabulary(
                start, min(rows, SIZE - start), dist.group.WORLD, Truncation(*cut)
            )
            values, entropy = log_probs_and_entropy(hidden, shard, targets, vocabulary, 0.7, 64, 1)
            (values + entropy_coef * entropy if entropy_coef else values).sum().backward()
            results.append((values.detach(), entropy.detach(), hidden.grad, weight.grad))
    return results


@pytest.mark.parametrize("size", [1, 2])
def test_log_probs_entropy_and_gradients_on_the_cut_distribution(ranks, size):
    found = zip(*ranks(size).run(on_shards), strict=True)
    for cut in CUTS:
        for entropy_coef in (0, 0.3):
            hidden, weight, targets = problem()
            table = oracle.cut(hidden @ weight.T / 0.7, targets, *cut).log_softmax(-1)
            values, entropy = table[range(70), targets], -(table.exp() * table).sum(-1)
            (values + entropy_coef * entropy).sum().backward()
            of_ranks = [torch.stack(part) for part in zip(*next(found), strict=True)]
            ours = (of_ranks[0][-1], of_ranks[1][-1], of_ranks[2].sum(0), of_ranks[3].sum(0))
            expected = (values, entropy, hidden.grad, weight.grad)
            torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
