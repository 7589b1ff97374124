"""Chooses each token's experts, or replays the engine's choice (R3; Ma et al., 2025).

A router's choice is discrete, so a rounding error can give a token other experts in the trainer
than in the engine. With replay the choice is the engine's and the weights are the trainer's own,
so the router still gets its gradient.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.types import RouteSpec
from megarl.utils.statistics import Stats, stats_of


def own_part(of_row: torch.Tensor) -> torch.Tensor:
    """Return this rank's slice of a packed row [tokens, ...] under tensor and context parallel."""
    group = parallel_state.get_tensor_and_context_parallel_group()
    return of_row.chunk(group.size())[int(group.rank())]


def route_spec(spec: ModelSpec, config: ActorConfig) -> RouteSpec:
    """Return which layers' routes each rank of the pipeline reads. Stages go round the ranks."""
    sizes = spec.stage_sizes(config.stages)
    stage_of_layer = [stage for stage, size in enumerate(sizes) for _ in range(size)]
    columns: list[list[int]] = [[] for _ in range(config.pipeline_parallel)]
    for column, index in enumerate(spec.expert_layers):
        columns[stage_of_layer[index] % config.pipeline_parallel].append(column)
    return RouteSpec(columns, spec.experts_per_token)


class Routers:
    """Replaces the routing rule of Megatron's routers, which know only some families' rules.

    Args:
        replays: whether tokens go to the experts that the engine chose, where those are known.
    """

    def __init__(self, spec: ModelSpec, layers: Iterable[Any], replays: bool) -> None:
        self._rule = spec.routing
        self._experts_per_token = spec.experts_per_token
        self._replays = replays
        # From Megatron's layer numbers, which start at 1, to places among the layers with experts.
        self._column_of = {index + 1: column for column, index in enumerate(spec.expert_layers)}
        self._biases = []
        if self._rule.choice_bias:
            for name, tensor in WeightReader(ModelSpec.read(spec.folder)).fixed():
                if name.endswith(self._rule.choice_bias):
                    self._biases.append(tensor.to(device.current(), torch.float32))
        # Counts over tokens and layers: all; those with the engine's routes; those for which the
        # trainer's router chose other experts; those that really went to other experts.
        self._tally = torch.zeros(4, dtype=torch.long, device=device.current())

        # Of the layer that is being computed.
        self._column = 0
        self._is_real = torch.empty(0)
        self._engines_choice: torch.Tensor | None = None

        self._own_columns: list[int] = []  # the only ones whose routes this rank is sent
        for layer in layers:
            if layer.layer_number in self._column_of:
                self._own_columns.append(self._column_of[layer.layer_number])
                layer.register_forward_pre_hook(self._enter, with_kwargs=True)
                layer.mlp.router.routing = self._route

    def _enter(self, layer: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        packed = kwargs["packed_seq_params"]
        self._column = self._column_of[layer.layer_number]
        self._is_real = own_part(packed.layout.is_real)
        self._engines_choice = None
        if packed.routes is not None:
            of_layer = packed.routes[:, self._own_columns.index(self._column)]
            self._engines_choice = own_part(of_layer).long()

    def _route(self, logits: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each token's weight for each expert and which are chosen, [tokens, experts]."""
        rule = self._rule
        logits = logits.flatten(0, -2)
        scores = logits.sigmoid() if rule.scores == "sigmoid" else logits.softmax(dim=-1)
        chosen = self._final_choice(self._choose(scores.detach()))
        if rule.scores == "softmax" and rule.normalises:
            weights = logits.gather(1, chosen).softmax(dim=-1)
        else:
            weights = scores.gather(1, chosen)
            if rule.normalises:
                weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, weights * rule.scale), is_chosen

    def _choose(self, scores: torch.Tensor) -> torch.Tensor:
        """Pick the best experts by their scores: [tokens, experts] to [tokens, experts chosen]."""
        if self._biases:
            scores = scores + self._biases[self._column]
        if self._rule.groups > 1:
            grouped = scores.unflatten(1, (self._rule.groups, -1))
            group_scores = grouped.topk(2).values.sum(dim=-1)
            best = group_scores.topk(self._rule.chosen_groups).indices
            penalty = torch.full_like(group_scores, -torch.inf).scatter(1, best, 0.0)
            scores = (grouped + penalty[..., None]).flatten(1)
        return scores.topk(self._experts_per_token).indices

    def _final_choice(self, own: torch.Tensor) -> torch.Tensor:
        """Pick the engine's experts under routing replay, else the router's. Count mismatches."""
        engines = self._engines_choice
        if engines is None:
            return own
        is_known = engines[:, 0] >= 0
        chosen = torch.where(is_known[:, None], engines, own) if self._replays else own
        if torch.is_grad_enabled():
            expected = engines.sort().values
            own_differs = is_known & (own.sort().values != expected).any(dim=1)
            final_differs = is_known & (chosen.sort().values != expected).any(dim=1)
            counted = torch.stack([self._is_real, is_known, own_differs, final_differs])
            self._tally += counted.sum(dim=1)
        return chosen

    def take(self) -> Stats:
        """Return how often trainer and engine chose different experts since the last call.

        All ranks call this together.
        """
        dist.all_reduce(self._tally)
        real, known, own_differs, final_differs = self._tally.tolist()
        self._tally.zero_()
        if not known:
            return {}
        return stats_of(
            routed_tokens=known / real,
            router_disagreement=own_differs / known,
            routed_differently=final_differs / known,
        )
