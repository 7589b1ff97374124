"""Takes tokens to their experts and back, with the same result in every pass.

Megatron's dispatcher sums the outputs of a token's experts by atomic adds in bfloat16, and so its
gradients too. Their order changes between passes, which can flip a later layer's routing. Here each
token gathers its own rows and sums them in float32. The communication remains Megatron's.
"""

from typing import Any, NamedTuple

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from megarl.training import kernels
from megarl.training.kernels import unpermute as fused


class Permutation(NamedTuple):
    """Lays out rows that are copies of tokens, equally many of each.

    Attributes:
        sources: the token that each row copies, [tokens x copies].
        places: the rows of each token, [tokens, copies].
    """

    sources: Tensor
    places: Tensor

    @classmethod
    def by_expert(cls, experts: Tensor) -> "Permutation":
        """Return the stable order by expert, given the experts of each token, [tokens, copies]."""
        # A GPU sorts by radix, so its time grows with the keys' width.
        order = experts.flatten().to(torch.int16).argsort(stable=True)
        rows = torch.arange(len(order), device=order.device)
        places = torch.empty_like(order).scatter_(0, order, rows)
        return cls(order // experts.shape[1], places.view(experts.shape))


def permute(tokens: Tensor, permutation: Permutation) -> Tensor:
    """Copy each token to its rows: [tokens, ...] to [tokens x copies, ...]."""
    rows: Tensor = _Permute.apply(tokens, permutation)
    return rows


def unpermute(rows: Tensor, permutation: Permutation) -> Tensor:
    """Sum each token's rows in float32 and in a fixed order: [tokens x copies, ...] to tokens."""
    tokens: Tensor = _Unpermute.apply(rows, permutation)
    return tokens


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return tokens.index_select(0, permutation.sources)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return unpermute(grads[0], ctx.permutation), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        places = permutation.places
        if places.shape[1] == 1:
            return rows.index_select(0, places.flatten())
        if kernels.is_used("unpermute", rows):
            tokens: Tensor = fused.sum_rows(rows.contiguous(), places)
            return tokens
        gathered: Tensor = rows.index_select(0, places.flatten()).unflatten(0, places.shape)
        return gathered.sum(dim=1, dtype=torch.float32).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return permute(grads[0], ctx.permutation), None


def install(moe_layer: Any) -> None:
    """Make one of Megatron's `MoELayer`s use `Dispatcher`."""
    moe_layer.token_dispatcher.__class__ = Dispatcher


class Dispatcher(MoEAlltoAllTokenDispatcher):
    """Replaces the steps before and after the two all-to-alls of Megatron's dispatcher.

    It drops no token, and takes each expert to be whole on one rank. The experts' token counts
    stay on the device. The host waits once, for the all-to-all's sizes, and without expert parallel
    not at all.
    """

    # The all-to-all's sizes: tensors on the device from `preprocess`, and then lists.
    input_splits: Any
    output_splits: Any

    def dispatch_preprocess(
        self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Copy each token for each of its experts, and sort the copies by expert.

        Args:
            hidden_states: [tokens, 1, hidden].
            routing_map: which experts each token goes to, [tokens, experts].
            probs: the router's weight for each, [tokens, experts].

        Returns:
            The copies [tokens x experts per token, hidden], and the weight of each.
        """
        self.hidden_shape = hidden_states.shape
        self.tokens_per_expert = self.preprocess(routing_map)
        copies = self.config.moe_router_topk
        # Given the size of its result, this does not wait for the GPU.
        chosen = torch.nonzero_static(routing_map, size=len(routing_map) * copies)
        experts = chosen[:, 1].view(-1, copies)
        self._sent = Permutation.by_expert(experts)
        weights = probs.gather(1, experts).flatten()
        weights = torch.empty_like(weights).scatter(0, self._sent.places.flatten(), weights)
        return permute(hidden_states.flatten(0, -2), self._sent), weights

    def _maybe_dtoh_and_synchronize(self, _point: str, tokens_per_expert: Tensor) -> Tensor:
        """Bring the all-to-all's sizes to the host. Megatron calls this just before it."""
        if self.ep_size > 1:
            self.input_splits, self.output_splits = self.splits_on_host()
        return tokens_per_expert

    def splits_on_host(self) -> list[list[int]]:
        """Return how many rows go to each expert-parallel rank, and how many come from each."""
        splits: list[list[int]] = torch.stack([self.input_splits, self.output_splits]).tolist()
        return splits

    def dispatch_postprocess(self, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sort the rows by expert again, since they arrive by rank and only then by expert.

        Returns:
            The rows, how many each of this rank's experts has, and the router's weight for each.
        """
        self._received = None
        if self.ep_size > 1 and self.num_local_experts > 1:
            counts = self.num_global_tokens_per_local_expert.flatten()  # [ranks x local experts]
            runs = torch.repeat_interleave(counts, output_size=len(rows))
            self._received = Permutation.by_expert(runs[:, None] % self.num_local_experts)
            rows = permute(rows, self._received)
            probs = permute(probs, self._received)
        return rows, self.tokens_per_expert, probs

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        """Put the experts' outputs in the order in which their inputs arrived."""
        return rows if self._received is None else unpermute(rows, self._received)

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        """Sum the outputs of each token's experts, which already carry the router's weights."""
        return unpermute(rows, self._sent).view(self.hidden_shape)
