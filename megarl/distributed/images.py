"""Sends each image once to the ranks whose vision tower reads it, even if sequences share it."""

import json
from collections.abc import Mapping

import torch

from megarl.distributed.exchange import all_to_all
from megarl.distributed.mesh import Mesh
from megarl.types import FIRST_STAGE, Batch


def send_sources(mesh: Mesh, batch: Batch, own: Mapping[str, str]) -> None:
    """Send the first pipeline stage the path or data URL of each image in its shard of a batch.

    Args:
        own: the sources of the images in this rank's own sequences, by digest.
    """
    if not any(sequence.images for shard in batch.shards for sequence in shard):
        return
    world = mesh.world

    payloads = []  # for each data-parallel rank
    for shard in batch.shards:
        senders = {image.digest: s.owner_rank for s in shard for image in s.images}
        sources = {digest: own[digest] for digest, rank in senders.items() if rank == world.rank}
        encoded = bytearray(json.dumps(sources).encode())
        payloads.append(torch.frombuffer(encoded, dtype=torch.uint8))
    outgoing = [
        [payloads[receiver.dp_rank]] if FIRST_STAGE in receiver.stages else []
        for receiver in mesh.coordinates
    ]

    # Unlike tokens, the sources have sizes that the receivers do not know.
    sizes_out = [[torch.tensor([sum(map(len, tensors))])] for tensors in outgoing]
    sizes_in = all_to_all(world, sizes_out, [[1]] * world.size, torch.long)
    sizes = [[int(size)] for (size,) in sizes_in]
    for (payload,) in all_to_all(world, outgoing, sizes, torch.uint8):
        if len(payload):
            batch.image_sources |= json.loads(payload.numpy().tobytes())
