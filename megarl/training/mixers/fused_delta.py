"""Runs flash-linear-attention's convolution and delta rule on a packed prefix tree.

Its kernels know only separate sequences, each with a state to start from. So every segment is a
sequence to them, which starts from the end of the segment that it follows.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.training.kernels import linear_attention
from megarl.training.kernels.linear_attention import Spans
from megarl.training.mixers.delta_rule import levels_of
from megarl.training.packing import Layout, upload


class _Plan:
    """Holds a micro-batch's indices on the device, which all layers share.

    Attributes:
        row: all segments, as they stand.
        levels: the segments at each depth of the tree.
        sizes: each level's tokens.
        parents: for each level's segments, their parents' places in the level before.
        orders: the tokens level by level, and the inverse. None if they stand so already.
        tails: the results of `_tails`, by width.
    """

    def __init__(self, layout: Layout) -> None:
        device = layout.device
        levels = levels_of(layout, longest_first=False)
        self.row = Spans.of([segment.length for segment in layout.segments], device)
        self.levels = [Spans.of(list(map(len, level.tokens)), device) for level in levels]
        self.sizes = [sum(map(len, level.tokens)) for level in levels]
        self.parents = upload([level.parents for level in levels], device)
        order = torch.cat([tokens for level in levels for tokens in level.tokens])
        is_sorted = bool((order.diff() > 0).all())
        self.orders = None if is_sorted else upload([order, order.argsort()], device)
        self.tails: dict[int, list[Tensor]] = {}


_plans: "weakref.WeakKeyDictionary[Layout, _Plan]" = weakref.WeakKeyDictionary()


def _plan_of(layout: Layout) -> _Plan:
    if layout not in _plans:
        _plans[layout] = _Plan(layout)
    return _plans[layout]


def _tails(layout: Layout, width: int) -> list[Tensor]:
    """Return the indices of the `width` tokens before each segment, and which of them are missing.

    Both are [segments * width]. A token that would stand before its sequence's start has index 0.
    """
    tails = np.full((len(layout.segments), width), -1)
    for number, segment in enumerate(layout.segments):
        if segment.follows is not None:
            parent = np.arange(*layout.offsets[segment.follows : segment.follows + 2])
            tails[number] = np.concatenate([tails[segment.follows], parent[-width:]])[-width:]
    index = torch.from_numpy(tails).flatten()
    return upload([index.clamp(min=0), index < 0], layout.device)


def convolve(inputs: Tensor, weight: Tensor, layout: Layout) -> Tensor:
    """Return the SiLU of a causal convolution along each token's history, [tokens, channels].

    Args:
        weight: [channels, width].
    """
    plan = _plan_of(layout)
    history = None
    if not layout.is_flat:
        width = weight.shape[1]
        if width not in plan.tails:
            plan.tails[width] = _tails(layout, width)
        index, is_missing = plan.tails[width]
        before = inputs.index_select(0, index).masked_fill(is_missing[:, None], 0)
        history = before.unflatten(0, (-1, width)).mT
    return linear_attention.convolve(inputs, weight, history, plan.row)


def scan(layout: Layout, *inputs: Tensor) -> Tensor:
    """Compute what `delta_rule.scan` does, with one call of the kernel for each level."""
    plan = _plan_of(layout)
    if layout.is_flat:
        query, key, value, log_decay, strength = inputs
        return linear_attention.delta_rule(
            query, key, value, log_decay, strength, None, plan.row, False
        )[0]
    if plan.orders:
        inputs = tuple(_Permute.apply(tensor, *plan.orders) for tensor in inputs)

    outputs = []
    states: Tensor | None = None
    by_level = zip(*(tensor.split(plan.sizes) for tensor in inputs), strict=True)
    for depth, (query, key, value, log_decay, strength) in enumerate(by_level):
        initial = None if states is None else states.index_select(0, plan.parents[depth])
        has_next = depth + 1 < len(plan.levels)
        output, states = linear_attention.delta_rule(
            query, key, value, log_decay, strength, initial, plan.levels[depth], has_next
        )
        outputs.append(output)
    joined = torch.cat(outputs)
    if plan.orders:
        joined = _Permute.apply(joined, *reversed(plan.orders))
    return joined


class _Permute(torch.autograd.Function):
    """Reorders rows. The gradient is one gather by the inverse order, with no zeros and no sums."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, ctx.inverse), None, None
