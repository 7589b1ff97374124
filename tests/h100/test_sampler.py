"""Top-k and top-p in vLLM's GPU sampler keep the tokens that the trainer keeps, ties included."""

from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megarl.training.nucleus import Truncation, floor_of
from tests.h100 import cases, plain
from tests.support import oracle

pytestmark = pytest.mark.slow
TRUNCATIONS = [Truncation(top_k=4), Truncation(top_p=0.6), Truncation(20, 0.8), Truncation()]


def in_triples(name, tensor):
    """Give three tokens each the same row of the head, so that their logits always tie."""
    return tensor[torch.arange(len(tensor)) // 3] if name == "lm_head.weight" else tensor


def logits_and_deltas(engine, requests):
    """Sample, and return by request the logits that the sampler got and the engine's deltas."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    sample = Sampler.__call__
    logits = defaultdict(list)
    deltas = defaultdict(list)

    def record(sampler, rows, batch):
        for internal_id, row in zip(batch.req_ids, rows, strict=True):
            logits[internal_id.rpartition("-")[0]].append(row.clone())
        return sample(sampler, rows, batch)

    for request in requests:
        engine.add(request)
    with mock.patch.object(Sampler, "__call__", record):
        while engine.busy:
            for delta in engine.step():
                deltas[delta.id].append(delta)
    engine.drain()
    return {id: (torch.stack(logits[id]), deltas[id]) for id in deltas}


def kept_by_the_trainer(_, logits, truncation):
    if not truncation:
        return torch.ones_like(logits, dtype=torch.bool)
    return logits >= floor_of(logits, truncation, dist.group.WORLD)


class TestSampler(cases.OnOneEngine):
    family = "llama"

    def test_log_probs_are_the_trainers_from_the_same_logits(self, engine, folders, tmp_path):
        """All kinds of truncation meet in one batch."""
        engine.sleep_and_load(plain.write_changed(folders[0], tmp_path / "ties", in_triples))
        untruncated = cases.requests([[3, 4, 5]] * len(TRUNCATIONS), new_tokens=6)
        requests = [
            replace(request, top_k=truncation.top_k, top_p=truncation.top_p)
            for request, truncation in zip(untruncated, TRUNCATIONS, strict=True)
        ]
        (results,) = engine.run(logits_and_deltas, requests)
        for request, truncation in zip(requests, TRUNCATIONS, strict=True):
            logits, deltas = results[request.id]
            logits = logits.float() / request.temperature
            (is_kept,) = engine.run(kept_by_the_trainer, logits, truncation)
            tokens = torch.tensor([token for delta in deltas for token in delta.tokens])
            table = logits.masked_fill(~is_kept, -torch.inf).log_softmax(-1)
            expected = table.gather(1, tokens[:, None])[:, 0]
            found = [logprob for delta in deltas for logprob in delta.logprobs]
            assert found == pytest.approx(expected.tolist(), abs=1e-5), truncation


def kept_by_the_engine(world, logits, truncation, splits_rows):
    from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

    from megarl.compat import vllm_sampler

    def split(logits, *arguments):
        *_, p, mask_value, processors = arguments
        topk_topp_triton._apply_topp_split(logits, None, p, mask_value, processors)

    vllm_sampler.keep_ties()
    k = torch.full([len(logits)], truncation.top_k) if truncation.top_k else None
    p = torch.full([len(logits)], truncation.top_p) if truncation.top_p < 1 else None
    kernel = split if splits_rows else topk_topp_triton._topk_topp
    with mock.patch.object(topk_topp_triton, "_topk_topp", kernel):
        return topk_topp_sampler.apply_top_k_top_p(logits, k, p).isfinite()


@pytest.mark.parametrize(
    ("truncation", "splits_rows"),
    [
        (Truncation(top_k=50), False),
        (Truncation(top_p=0.7), False),
        (Truncation(top_p=0.95), False),
        (Truncation(50, 0.9), False),
        (Truncation(top_p=0.7), True),  # vLLM's kernels for a small batch, on CUDA tensors only
    ],
    ids=str,
)
def test_the_same_tokens_are_kept_of_a_large_vocabulary(h100s, truncation, splits_rows):
    generator = torch.Generator().manual_seed(0)
    logits = (12 + 2.5 * torch.randn(4, 20_000, generator=generator)).bfloat16().float() / 0.8
    (is_kept,) = h100s(1).run(kept_by_the_engine, logits, truncation, splits_rows)
    best = logits.argmax(dim=1)
    expected = oracle.cut(logits, best, truncation.top_k, truncation.top_p) == logits
    assert torch.equal(is_kept, expected)
    assert torch.equal(is_kept, h100s(1).run(kept_by_the_trainer, logits, truncation)[0])
