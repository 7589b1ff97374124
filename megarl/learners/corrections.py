"""The parts of the loss that depend on a whole batch, which a micro-batch cannot see."""

import itertools
from collections import Counter
from collections.abc import Iterator

import torch

from megarl.config import AlgorithmConfig
from megarl.distributed.mesh import Mesh
from megarl.formulas.aggregation import token_weight
from megarl.formulas.importance_sampling import importance_weights, rejected
from megarl.types import Batch, EpisodeId


def complete(batches: list[Batch], config: AlgorithmConfig, mesh: Mesh, limit: int) -> None:
    """All ranks call this together, before the first update. `limit` is the response limit."""
    if config.rejection and not config.corrects_by_current_policy:
        for batch in batches:
            _discount_rejected(batch, config, mesh)
    scale = 1 / _mean_weight(batches, config, mesh) if config.correction_normalize else None
    for batch in filter(lambda batch: batch.is_last_stage, batches):
        if scale:
            batch.fields["weight_scale"] = [_filled(s.trained, scale) for s in batch.shard]
        if (aggregation := config.penalty_aggregation) != "same":
            batch.fields["penalty_weights"] = [
                _filled(s.trained, token_weight(aggregation, batch, limit, s)) for s in batch.shard
            ]


def _filled(size: int, value: float) -> torch.Tensor:
    return torch.full([size], value, dtype=torch.float32)


def _episodes(batch: Batch, mesh: Mesh) -> Iterator[tuple[EpisodeId, list[torch.Tensor]]]:
    """On a collector, each episode's old log-probs, the engine's, and its length."""
    shard = batch.shard if mesh.coordinate.is_collector else []
    for id, own in itertools.groupby(range(len(shard)), lambda row: shard[row].episode):
        rows, names = list(own), ("old_logprobs", "rollout_logprobs")
        old, rollout = (torch.cat([batch.fields[name][row] for row in rows]) for name in names)
        yield id, [old, rollout, torch.tensor([len(old)])]


def _discount_rejected(batch: Batch, config: AlgorithmConfig, mesh: Mesh) -> None:
    """As in verl, rejected tokens leave the loss's denominators."""
    own = Counter[EpisodeId]()
    for id, (old, rollout, length) in _episodes(batch, mesh):
        own[id] += int(rejected(old, rollout, length, config.rejection).sum())
    counts = sum(mesh.world.all_gather(own), Counter[EpisodeId]())
    batch.total_tokens = max(batch.total_tokens - counts.total(), 1)
    batch.episode_tokens = {id: max(n - counts[id], 1) for id, n in batch.episode_tokens.items()}


def _mean_weight(batches: list[Batch], config: AlgorithmConfig, mesh: Mesh) -> float:
    """Over the step's tokens, or with weights for whole sequences over those."""
    total, count = 0.0, 0
    bounds = config.correction_floor, config.correction_cap
    for batch in batches:
        for _, (old, rollout, length) in _episodes(batch, mesh):
            weights = importance_weights(old, rollout, length, config.correction, *bounds)
            weights = weights[:1] if config.correction.startswith("sequence") else weights
            total, count = total + weights.double().sum().item(), count + len(weights)
    totals, counts = zip(*mesh.world.all_gather((total, count)), strict=True)
    mean: float = sum(totals) / max(sum(counts), 1)
    return mean if mean > 1e-8 else 1.0
