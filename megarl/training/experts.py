"""Measures the experts' load, and adds the load-balancing loss of Fedus et al. (2021).

The router's z-loss is from ST-MoE (Zoph et al., 2022). Megatron's own auxiliary losses would count
padding tokens, and are scaled for its own token count. Here a token counts once for each sequence
that it stands for in the prefix tree, so sharing changes neither loss.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils

from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.models.spec import ModelSpec
from megarl.training.routing import own_part
from megarl.utils.statistics import Stats, stats_of


class ExpertLoad:
    """Hooks into the routers to count each expert's tokens, and to add the auxiliary losses.

    Attributes:
        total_tokens: those of the whole batch on all ranks, by which the losses are divided.
    """

    def __init__(self, spec: ModelSpec, layers: Iterable[Any], config: ActorConfig) -> None:
        self.spec = spec
        self.total_tokens = 1
        self.balance_coef = config.moe_balance_coef
        if config.moe_balance_layers == "mean":
            self.balance_coef /= len(spec.expert_layers)
        self.z_coef = config.moe_z_coef

        # By Megatron's layer numbers, which start at 1.
        self._row_of = {index + 1: row for row, index in enumerate(spec.expert_layers)}
        self._counts = torch.zeros(len(self._row_of), spec.experts, device=device.current())
        self._uses = torch.empty(0)  # [this rank's tokens, 1], 0 on filler
        for layer in layers:
            if layer.layer_number in self._row_of:
                layer.register_forward_pre_hook(self._note_tokens, with_kwargs=True)
                layer.mlp.router.register_forward_hook(self._count)

    @contextmanager
    def without_losses(self) -> Iterator[None]:
        """This context manager turns the auxiliary losses off."""
        coefficients = (self.balance_coef, self.z_coef)
        self.balance_coef = 0.0
        self.z_coef = 0.0
        try:
            yield
        finally:
            self.balance_coef, self.z_coef = coefficients

    def _note_tokens(self, _layer: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        # For each layer, since one that is recomputed belongs to an earlier micro-batch.
        self._uses = own_part(kwargs["packed_seq_params"].layout.uses)[:, None]

    def _count(self, router: Any, inputs: Any, result: tuple[torch.Tensor, torch.Tensor]) -> Any:
        if not torch.is_grad_enabled():
            return result
        probs, routing_map = result  # both [tokens, experts]
        # Filler is masked, not indexed away: indexing by a mask would wait for the GPU.
        counts = (routing_map * self._uses).sum(dim=0)
        self._counts[self._row_of[router.layer_number]].add_(counts)
        if not (self.balance_coef or self.z_coef):
            return result

        dist.all_reduce(counts, group=parallel_state.get_tensor_and_context_parallel_group())
        shares = self.spec.experts * counts / counts.sum().clamp(min=1)
        scores = router.gating(inputs[0]).flatten(0, -2)
        # Sigmoids are normalised over all experts, as in DeepSeek-V3.
        logits = F.logsigmoid(scores) if self.spec.routing.scores == "sigmoid" else scores
        balance = ((logits.softmax(dim=-1) * self._uses) @ shares).sum()
        z_loss = (scores.logsumexp(dim=-1, keepdim=True).square() * self._uses).sum()
        loss = (self.balance_coef * balance + self.z_coef * z_loss) / self.total_tokens
        return moe_utils.MoEAuxLossAutoScaler.apply(probs, loss), routing_map

    def take(self) -> Stats:
        """Return how evenly the experts were used since the last call. All ranks call together."""
        dist.all_reduce(self._counts)
        load = self._counts / self._counts.mean(dim=1, keepdim=True)
        self._counts.zero_()
        return stats_of(
            expert_load_max=load.amax(dim=1),
            expert_load_min=load.amin(dim=1),
            idle_experts=load == 0,
        )
