"""Computes the gated delta rule on a packed row, by the chunked scan of Yang et al. (2024).

For each head, with the state S [key dim, value dim], the decay a and the writing strength b:

    S <- a S;  S <- S + b k (v - S^T k)^T;  output = S^T q / sqrt(key dim)

There is a pass for each level of the prefix tree. The first starts from a state of 0, and each
later one starts a segment from the last state of the segment that it follows.
"""

import itertools
import weakref
from typing import NamedTuple

import torch
import torch.nn.functional as F

from megarl.training.packing import Layout, upload

CHUNK = 64


class _Pass(NamedTuple):
    """Lists the segments at one depth of a packed prefix tree for the scan in plain torch.

    Attributes:
        tokens: their indices in the row: all first chunks, then all second ones, and so on.
            Padding is one past the row's end.
        parents: the segment that each follows, among those of the pass before, [segments].
        running: how many of them have a first chunk, a second one, and so on.
    """

    tokens: torch.Tensor
    parents: torch.Tensor
    running: list[int]


class _Plan(NamedTuple):
    passes: list[_Pass]
    row_order: torch.Tensor  # where each token of the row lies among the passes' outputs


# All layers use one micro-batch's plan.
_plans: "weakref.WeakKeyDictionary[Layout, _Plan]" = weakref.WeakKeyDictionary()


def scan(
    layout: Layout, query: torch.Tensor, key: torch.Tensor, *others: torch.Tensor
) -> torch.Tensor:
    """Apply the gated delta rule along each sequence of a packed row, in plain torch.

    Args:
        query, key: not yet L2-normalised, [tokens, key heads, key dim].
        others: the values [tokens, heads, value dim], and then the log of the decay and the writing
            strength, each [tokens, heads].

    Returns:
        The outputs, [tokens, heads, value dim].
    """
    if layout not in _plans:
        _plans[layout] = _plan(layout)
    plan = _plans[layout]
    heads = others[0].shape[1]
    inputs = [_unit_heads(query, heads), _unit_heads(key, heads), *others]

    # A padding token of zeros neither decays the state nor writes to it.
    padded = [torch.cat([tensor, torch.zeros_like(tensor[:1])]) for tensor in inputs]
    outputs = []
    states: torch.Tensor | None = None
    for level in plan.passes:
        initial = None if states is None else states.index_select(0, level.parents)
        of_level = [tensor.index_select(0, level.tokens) for tensor in padded]
        output, states = _by_chunks(level, initial, *of_level)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, plan.row_order).to(query.dtype)


def _unit_heads(heads: torch.Tensor, value_heads: int) -> torch.Tensor:
    """L2-normalise queries or keys, and repeat their heads to match the value heads."""
    exact = heads.float()
    unit: torch.Tensor = exact * (exact.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    return unit.to(heads.dtype).repeat_interleave(value_heads // heads.shape[1], dim=1)


class Level(NamedTuple):
    """Lists the segments at one depth of a packed prefix tree."""

    tokens: list[torch.Tensor]  # each segment's indices in the row, on the host
    parents: torch.Tensor  # the segment that each follows, among those of the level before


def levels_of(layout: Layout, longest_first: bool) -> list[Level]:
    """Sort a packed prefix tree's segments by depth, and then by length or as they stand."""
    segments = layout.segments
    depths: list[int] = []
    for segment in segments:
        depths.append(0 if segment.follows is None else depths[segment.follows] + 1)
    by_depth: list[list[int]] = [[] for _ in range(max(depths) + 1)]
    for number, depth in enumerate(depths):
        by_depth[depth].append(number)

    levels = []
    place_in_level: dict[int | None, int] = {None: 0}
    for numbers in by_depth:
        if longest_first:
            numbers.sort(key=lambda number: -segments[number].length)
        place_in_level |= {number: place for place, number in enumerate(numbers)}
        parents = torch.tensor([place_in_level[segments[n].follows] for n in numbers])
        tokens = [torch.arange(layout.offsets[n], layout.offsets[n + 1]) for n in numbers]
        levels.append(Level(tokens, parents))
    return levels


def _plan(layout: Layout) -> _Plan:
    """Pad each segment to whole chunks, and arrange those into one pass for each level."""
    total = layout.offsets[-1]
    passes = []
    orders = []
    for level in levels_of(layout, longest_first=True):
        chunks = [F.pad(s, (0, -len(s) % CHUNK), value=total).split(CHUNK) for s in level.tokens]
        rounds = [[c for c in nth if c is not None] for nth in itertools.zip_longest(*chunks)]
        orders.append(torch.cat(list(itertools.chain.from_iterable(rounds))))
        tokens, parents = upload([orders[-1], level.parents], layout.device)
        passes.append(_Pass(tokens, parents, list(map(len, rounds))))
    row_order = torch.cat(orders).argsort()[:total]
    return _Plan(passes, upload([row_order], layout.device)[0])


def _by_chunks(
    level: _Pass, state: torch.Tensor | None, *inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the delta rule over some segments in plain torch, a chunk of tokens at a time.

    Returns:
        The outputs [padded tokens, heads, value dim], and each segment's last state.
    """
    # Each is [chunks, heads, CHUNK, ...]. Only the state passes from chunk to chunk.
    query, key, value, log_decay, strength = (
        tensor.float().unflatten(0, (-1, CHUNK)).transpose(1, 2) for tensor in inputs
    )
    query = query * query.shape[-1] ** -0.5
    strength = strength[..., None]
    since_start = log_decay.cumsum(dim=-1)[..., None]
    over_chunk = since_start[:, :, -1:]
    between = (since_start - since_start.mT).tril().exp().tril()  # the decay from token j to i

    # A token writes its value less what the state holds for its key, so each write depends on the
    # chunk's earlier ones: a triangular system. Its solution is `written - erased @ state`.
    written, erased = torch.linalg.solve_triangular(
        (strength * key) @ key.mT * between,
        strength * torch.cat([value, key * since_start.exp()], dim=-1),
        upper=False,
        unitriangular=True,
    ).split([value.shape[-1], key.shape[-1]], dim=-1)
    terms = (
        written,
        erased,
        query * since_start.exp(),  # reads the state from before the chunk
        query @ key.mT * between,  # reads the chunk's own writes
        key * (over_chunk - since_start).exp(),  # carries those writes to the chunk's end
        over_chunk.exp(),  # decays the state
    )

    if state is None:
        state = key.new_zeros(level.running[0], key.shape[1], key.shape[-1], value.shape[-1])
    outputs = []
    ended = []  # the last states of the shorter segments
    rounds = zip(*(term.split(level.running) for term in terms), strict=True)
    for new, old, reads_state, reads_writes, keys, decay in rounds:
        if len(new) < len(state):
            state, finished = state.split([len(new), len(state) - len(new)])
            ended.append(finished)
        writes = new - old @ state
        outputs.append(reads_state @ state + reads_writes @ writes)
        state = decay * state + keys.mT @ writes
    return torch.cat(outputs).transpose(1, 2).flatten(0, 1), torch.cat([state, *ended[::-1]])
