"""Computes the policy loss's terms that need a whole batch, which no micro-batch can see."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.distributed.mesh import Mesh
from megarl.formulas.aggregation import token_weight
from megarl.formulas.importance_sampling import importance_weights, rejected
from megarl.types import Batch, EpisodeId


def add_batch_terms(
    batches: list[Batch], settings: AlgorithmConfig, mesh: Mesh, response_limit: int
) -> None:
    """Prepare a step's batches for rejection sampling, normalized weights and penalty weights.

    All ranks call this together, before the first update.
    """
    if settings.rejection and not settings.corrects_by_current_policy:
        for batch in batches:
            _discount_rejected(batch, settings, mesh)
    scale = None
    if settings.correction_normalize:
        scale = 1 / _mean_weight(batches, settings, mesh)
    aggregation = settings.penalty_aggregation
    for batch in batches:
        if not batch.is_last_stage:
            continue
        if scale:
            batch.fields["weight_scale"] = [_filled(s.trained, scale) for s in batch.shard]
        if aggregation != "same":
            batch.fields["penalty_weights"] = [
                _filled(s.trained, token_weight(aggregation, batch, response_limit, s))
                for s in batch.shard
            ]


def rows_by_episode(batch: Batch) -> dict[EpisodeId, list[int]]:
    """Find each episode's sequences in this rank's shard, in the order that they were sampled."""
    rows = defaultdict(list)
    for row, sequence in sorted(enumerate(batch.shard), key=lambda pair: pair[1].index):
        rows[sequence.episode].append(row)
    return rows


def _filled(size: int, value: float) -> Tensor:
    return torch.full([size], value, dtype=torch.float32)


def _episodes(batch: Batch, mesh: Mesh) -> Iterator[tuple[EpisodeId, Tensor, Tensor, Tensor]]:
    """Yield each episode's id, old log-probs, engine log-probs and length, on one rank only."""
    if not mesh.coordinate.is_collector:
        return
    for id, rows in rows_by_episode(batch).items():
        old = torch.cat([batch.fields["old_logprobs"][row] for row in rows])
        rollout = torch.cat([batch.fields["rollout_logprobs"][row] for row in rows])
        yield id, old, rollout, torch.tensor([len(old)])


def _discount_rejected(batch: Batch, settings: AlgorithmConfig, mesh: Mesh) -> None:
    """Subtract the tokens that rejection sampling masks from the loss's denominators, like verl."""
    own = Counter[EpisodeId]()
    for id, old, rollout, length in _episodes(batch, mesh):
        own[id] += int(rejected(old, rollout, length, settings.rejection).sum())
    counts = sum(mesh.world.all_gather(own), Counter[EpisodeId]())
    batch.total_tokens = max(batch.total_tokens - counts.total(), 1)
    batch.episode_tokens = {id: max(n - counts[id], 1) for id, n in batch.episode_tokens.items()}


def _mean_weight(batches: list[Batch], settings: AlgorithmConfig, mesh: Mesh) -> float:
    """Average the importance weights over a step's tokens, or sequence weights over episodes."""
    kind = settings.correction
    total = 0.0
    count = 0
    for batch in batches:
        for _, old, rollout, length in _episodes(batch, mesh):
            weights = importance_weights(
                old, rollout, length, kind, settings.correction_floor, settings.correction_cap
            )
            if kind.startswith("sequence"):
                weights = weights[:1]
            total += weights.double().sum().item()
            count += len(weights)
    totals, counts = zip(*mesh.world.all_gather((total, count)), strict=True)
    mean: float = sum(totals) / max(sum(counts), 1)
    return mean if mean > 1e-8 else 1.0
