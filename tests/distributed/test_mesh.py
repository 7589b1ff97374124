"""Who gets a method's input, and who returns data."""

from unittest import mock

import pytest
import torch.distributed as dist

from megarl.distributed.balance import cut_updates
from megarl.distributed.mesh import Local, Mesh, MeshCoordinate, one_to_all, split_by_dp
from tests.support.batches import experience_of, random_samples


class Inner:
    def __init__(self, mesh):
        self.mesh = mesh

    @one_to_all
    def add_rank(self, number):
        return number + self.mesh.world.rank

    @one_to_all
    def run(self, function):
        return function()

    @split_by_dp(reader=["tokens"])
    def tokens(self, batch):
        pairs = zip(batch.rows, batch.fields.get("tokens", ()), strict=False)
        return {row.key: tokens.tolist() for row, tokens in pairs}


class Outer:
    def __init__(self, mesh):
        self.mesh, self.inner = mesh, Inner(mesh)

    @one_to_all
    def add_rank(self, number):
        return self.inner.add_rank(number)

    @split_by_dp(reader=["tokens"])
    def tokens(self, batch):
        return self.inner.tokens(batch)


def two_by_two(world):
    """Ranks 0 and 2 share a DP index; ranks 2 and 1 collect, and only they read tokens."""
    collects = world.rank in (1, 2)
    return Mesh(world, MeshCoordinate(world.rank % 2, collects, roles=("reader",) * collects))


def nested(world):
    mesh = Mesh(world, MeshCoordinate(world.rank, is_collector=True))
    return Inner(mesh).add_rank(2), Outer(mesh).add_rank(2)


def test_workers_nest(ranks):
    assert ranks(4).run(nested) == [([2, 3, 4, 5], [2, 3, 4, 5])] * 4


def collect(world):
    worker = Inner(two_by_two(world))
    # A lambda cannot be pickled, so any attempt to send one would raise.
    result = (
        (world.rank, Local(lambda: None)) if worker.mesh.coordinate.is_collector else lambda: None
    )
    return [(rank, bulk.value is not None) for rank, bulk in worker.run(lambda: result)]


def test_only_collectors_send_and_bulk_stays_with_them(ranks):
    assert ranks(4).run(collect) == [[(2, rank == 2), (1, rank == 1)] for rank in range(4)]


def dispatch(world, samples):
    experience, advantages = experience_of(samples, world.rank, world.size)
    (update,) = cut_updates(experience, advantages, 100, dp_size=2)
    worker = Outer(two_by_two(world))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        first, second = worker.tokens(update), worker.tokens(update)
    assert first == second
    return first, [len(call.args[0]) for call in exchange.call_args_list]


def test_a_field_travels_once_and_only_to_its_readers(ranks):
    samples = random_samples()
    results = ranks(4).run(dispatch, samples)
    shares = results[0][0]
    assert shares[0] | shares[1] == {(s["group"], s["sample"]): s["tokens"] for s in samples}
    sizes = [sum(map(len, share.values())) for share in shares]
    assert sum(sizes) == sum(len(s["tokens"]) for s in samples)
    assert [received for _, received in results] == [[0], [sizes[1]], [sizes[0]], [0]]


def two_collectors(world):
    with pytest.raises(ValueError, match="exactly one collector"):
        Mesh(world, MeshCoordinate(0, is_collector=world.rank < 2))
    return "refused"


def test_a_dp_index_with_two_collectors_is_refused(ranks):
    assert ranks(4).run(two_collectors) == ["refused"] * 4
