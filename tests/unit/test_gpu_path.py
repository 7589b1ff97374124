"""The handover of a GPU between trainer and engine, on a model of what each keeps in its memory."""

import itertools
from unittest import mock

import pytest

from megarl.distributed import device
from megarl.weight_sync import WeightSync

SIZES = {
    "actor weights": 2,
    "actor state": 16,
    "reference weights": 2,
    "weights": 2,  # this and the next are the engine's
    "kv_cache": 18,
}


class Gpu:
    """Memory that torch frees stays in its cache, of no use to vLLM, until it is released."""

    def __init__(self, size):
        self.size = size
        self.held = {"actor weights", "actor state", "reference weights"}
        self.cached = set()

    def take(self, *parts):
        self.held.update(parts)
        assert sum(SIZES[part] for part in self.held | self.cached) <= self.size, "out of memory"

    def free(self, *parts):
        self.cached |= self.held.intersection(parts)
        self.held.difference_update(parts)


class Model:
    def __init__(self, gpu, name):
        self.gpu = gpu
        self.parts = [part for part in SIZES if part.startswith(name)]
        self.version = 0
        self.mesh = mock.Mock()

    def offload(self, weights):
        self.gpu.free(*(self.parts if weights else self.parts[1:]))

    def reload(self):
        self.gpu.take(*self.parts)

    def weights(self):
        assert self.parts[0] in self.gpu.held, "the weights are offloaded"
        yield self.version


class Engine:
    def __init__(self, gpu):
        self.gpu = gpu
        self.version = None
        self.loads = 0
        gpu.take("weights", "kv_cache")

    def sleep(self):
        self.gpu.held -= {"weights", "kv_cache"}
        self.version = None

    def wake(self, part):
        self.gpu.take(part)

    def load_weights(self, tensors):
        assert "weights" in self.gpu.held, "the engine is asleep"
        (self.version,) = tensors
        self.loads += 1


@pytest.mark.parametrize(
    ("sleeps", "offloads", "size"), [(True, True, 20), (True, False, 40), (False, False, 40)]
)
def test_in_any_order_of_calls_each_side_has_its_memory_and_the_latest_weights(
    sleeps, offloads, size
):
    """With sleep and offload, the GPU is only as large as either side alone."""
    for calls in itertools.product(["sample", "score", "update"], repeat=4):
        gpu = Gpu(size)
        actor = Model(gpu, "actor")
        reference = Model(gpu, "reference")
        sync = WeightSync(actor, sleeps, offloads, [reference])
        sampled_versions = set()
        with mock.patch.object(device, "release_cached_memory", gpu.cached.clear):
            engine = sync.start_engine(lambda: Engine(gpu))  # noqa: B023
            for call in calls:
                if call == "sample":
                    sync.to_engine()
                    assert {"weights", "kv_cache"} <= gpu.held
                    assert engine.version == actor.version
                    sampled_versions.add(actor.version)
                    continue
                if call == "update":
                    sync.weights_changed()
                    actor.version += 1
                else:
                    sync.to_trainer()
                assert {*actor.parts, *reference.parts} <= gpu.held
        if not sleeps:  # an engine that keeps its weights is sent each version once
            assert engine.loads == len(sampled_versions)
