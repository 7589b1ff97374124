"""Moves tokens from the ranks that sampled them straight to the ranks that train on them."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from megarl.distributed.world import World
from megarl.types import FIELD_DTYPES, Update


def deliver(world: World, update: Update, wanted: Sequence[tuple[int, set[str]]]) -> None:
    """Fill `update.fields`. `wanted` holds each rank's DP index and the fields that it reads."""
    for name in update.experience.fields:
        receivers = {
            rank: dp_rank
            for rank, (dp_rank, names) in enumerate(wanted)
            if name in names and (rank, name) not in update.delivered
        }
        if receivers:
            _send_field(world, update, name, receivers)
            update.delivered.update((rank, name) for rank in receivers)


def _send_field(world: World, update: Update, name: str, receivers: dict[int, int]) -> None:
    # Lengths and holders are known everywhere, so no sizes need to be exchanged.
    held, nothing = update.experience.held, torch.empty(0, dtype=FIELD_DTYPES[name])
    parcels = [
        torch.cat([nothing, *(held[row.key].tensor(name) for row in share if row.key in held)])
        for share in update.shares
    ]
    outgoing = [parcels[receivers[r]] if r in receivers else nothing for r in range(world.size)]
    rows = update.shares[receivers[world.rank]] if world.rank in receivers else []
    sizes = [0] * world.size
    for row in rows:
        sizes[row.owner_rank] += row.length
    incoming = nothing.new_empty(sum(sizes))
    dist.all_to_all_single(
        incoming, torch.cat(outgoing), sizes, [len(t) for t in outgoing], group=world.group
    )
    if world.rank in receivers:
        arrival = sorted(rows, key=lambda row: row.owner_rank)
        pieces = incoming.split([row.length for row in arrival]) if rows else []
        by_key = {row.key: piece for row, piece in zip(arrival, pieces, strict=True)}
        update.fields[name] = [by_key[row.key] for row in rows]
