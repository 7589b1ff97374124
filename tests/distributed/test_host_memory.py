"""What the trainer keeps on the host: offloaded tensors, and the optimizer's state."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.distributed import device, pinned
from megarl.training import adam, state
from megarl.training.inspection import bytes_on_device
from megarl.utils.errors import UserError
from tests.distributed import trainer_cases as cases
from tests.support.batches import random_samples
from tests.support.pretend_cuda import placement
from tests.support.worlds import Ranks

SAMPLES = random_samples()
ON_HOST = "actor.optimizer_offload=true"
# The clipping, the decay and the betas must all reach the update.
ADAM = ["actor.grad_clip=0.01", "actor.weight_decay=0.1", "actor.adam_betas=[0.8,0.9]"]
PIECE = 4096  # so that the matrices take several
FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16
SETUPS = {  # the model, TP and PP on two ranks, the dtype, and keys
    "DP2": ("qwen3", (1, 1), BFLOAT16, []),
    "DP2-float32": ("qwen3", (1, 1), FLOAT32, []),
    "EP2": ("qwen3_moe", (1, 1), BFLOAT16, ["actor.expert_parallel=2"]),
    "TP2-LoRA": ("qwen2", (2, 1), BFLOAT16, ["model.lora.rank=4"]),
    "interleaved": ("qwen3", (1, 2), BFLOAT16, ["actor.virtual_pipeline=2"]),
}


@pytest.fixture(scope="module")
def gpus():
    world = Ranks(2, pretend_cuda=True)
    yield world
    world.close()


def take_steps(world, engine, steps):
    """With an offload before each, as between rollouts."""
    for _ in range(steps):
        engine.offload(weights=False)
        engine.offload(weights=True)
        engine.reload()
        cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), 1e-3)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def weights_with_and_without(world, folder, layout, dtype, keys):
    found = []
    for more in ([], [ON_HOST]):
        engine, _ = cases.build(world, folder, layout, [*ADAM, *keys, *more], dtype)
        before = cases.weights_of(engine)
        with mock.patch.object(adam, "PIECE", PIECE):
            take_steps(world, engine, 3)
        found.append(cases.weights_of(engine))
    return before, *found


def assert_same_updates(world, model_folder, name, layout, dtype, keys):
    results = world.run(weights_with_and_without, model_folder(name), layout, dtype, keys)
    for before, on_device, on_host in results:
        assert same(on_device, on_host) and not same(before, on_host)


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_the_optimizer_on_the_host_gives_the_same_weights(ranks, model_folder, setup):
    assert_same_updates(ranks(2), model_folder, *setup)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DP2", "DP2-float32", "EP2"])
def test_the_optimizer_on_the_host_gives_the_same_weights_on_a_gpu(gpus, model_folder, name):
    assert_same_updates(gpus, model_folder, *SETUPS[name])


def resumed_weights(world, folder, checkpoints, dtype, layout):
    """After two steps at DP2, a checkpoint, and a third step, for each writer and reader."""
    found = {}
    for writer in ([], [ON_HOST]):
        checkpoint = checkpoints / str(len(writer))
        checkpoint.mkdir(exist_ok=True)
        engine, _ = cases.build(world, folder, (1, 1), [*ADAM, *writer], dtype)
        take_steps(world, engine, 2)
        state.save([engine], checkpoint)
        take_steps(world, engine, 1)
        unbroken = cases.weights_of(engine)
        for reader in ([], [ON_HOST]):
            engine, _ = cases.build(world, folder, layout, [*ADAM, *reader], dtype)
            engine.optimizer.steps = 2
            state.load(engine, checkpoint)
            take_steps(world, engine, 1)
            found[bool(writer), bool(reader)] = cases.weights_of(engine)
    return unbroken, found


@pytest.mark.parametrize(("dtype", "layout"), [(BFLOAT16, (1, 1)), (FLOAT32, (2, 1))], ids=str)
def test_checkpoints_are_interchangeable(ranks, model_folder, tmp_path, dtype, layout):
    results = ranks(2).run(resumed_weights, model_folder("qwen3"), tmp_path, dtype, layout)
    for unbroken, resumed in results:
        assert all(same(weights, resumed[False, False]) for weights in resumed.values())
        # Another layout adds in another order. A step moves a weight by up to 1e-3.
        tolerance = 0 if layout == (1, 1) else 1e-6
        for name, weight in resumed[True, True].items():
            assert (weight - unbroken[name]).abs().mean() <= tolerance


class NewOnDevice(TorchDispatchMode):
    """Finds the peak of the bytes that operators have put on the pretend device."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            given = {tensor.untyped_storage() for tensor in placement.tensors_in(args, kwargs)}
            made = {tensor.untyped_storage() for tensor in placement.tensors_in(result)}
        self._storages |= made - given
        on_device = [s for s in self._storages if getattr(s, "place", None) == placement.DEVICE]
        self.peak = max(self.peak, sum(storage.nbytes() for storage in on_device))
        return result


def device_peaks(world, folder, checkpoint, keys):
    """The most that each phase adds to the weights and gradients, in bytes for each weight."""
    checkpoint.mkdir(exist_ok=True)
    engine, _ = cases.build(world, folder, (1, 1), keys, BFLOAT16)
    elements = sum(parameter.numel() for parameter in engine.chunks[0].parameters())
    peaks = {}

    def measure(phase, action):
        with NewOnDevice() as meter:
            action()
        peaks[phase] = meter.peak / elements

    with mock.patch.object(adam, "PIECE", PIECE):
        measure("build", lambda: engine.optimizer)
        peaks["build"] -= 6  # Megatron's flat buffers for the weights and the gradients
        batch = cases.batch_of(world, engine, SAMPLES)
        engine.forward_backward(batch, lambda logprobs, _: -logprobs, lambda _: 1.0)
        measure("step", lambda: engine.optim_step(1e-3))
        measure("save", lambda: state.save([engine], checkpoint))
        measure("load", lambda: state.load(engine, checkpoint))
    return peaks


@pytest.mark.slow
def test_the_state_never_stands_on_the_device(gpus, model_folder, tmp_path):
    """At DP2, a rank's masters take 2 bytes for each weight, and its moments 4."""
    for peaks in gpus.run(device_peaks, model_folder("qwen3"), tmp_path / "device", []):
        assert peaks["build"] > 1.9 and peaks["step"] > 3.9
    for peaks in gpus.run(device_peaks, model_folder("qwen3"), tmp_path / "host", [ON_HOST]):
        assert max(peaks.values()) < 0.5, peaks  # one piece takes 0.4


@contextmanager
def pinning_counted():
    """Yields the bytes that are pinned after each new block, with no block left to torch."""
    gc.collect()
    before = sum(placement.registered.values())
    totals = []

    def counting(size):
        block = pinned.allocate(size)
        totals.append(sum(placement.registered.values()) - before)
        return block

    with (
        mock.patch.object(pinned, "LARGEST_CACHED_BLOCK", 0),
        mock.patch.object(device, "host_bytes", counting),
    ):
        yield totals


def pinned_over_cycles(world, folder, keys):
    """The pinned bytes over three cycles and after them, and the bytes that the model needs."""
    with pinning_counted() as totals:
        engine, _ = cases.build(world, folder, (1, 1), keys, BFLOAT16)
        take_steps(world, engine, 3)
        blocks = len(totals)
        take_steps(world, engine, 2)
        engine.offload(weights=True)
    elements = sum(parameter.numel() for parameter in engine.chunks[0].parameters())
    needed = elements * (2 + 12 / world.size)
    return max(totals) / needed, len(totals) - blocks, bytes_on_device(engine)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], [ON_HOST]], ids=["offload", "optimizer_offload"])
def test_no_more_is_pinned_than_is_needed(gpus, model_folder, keys):
    for ratio, later_blocks, left in gpus.run(pinned_over_cycles, model_folder("qwen3"), keys):
        assert ratio == pytest.approx(1, abs=0.02)
        assert later_blocks == left == 0


def test_a_large_block_is_unpinned_after_its_last_view_and_the_copies_in_flight():
    size = pinned.LARGEST_CACHED_BLOCK + 1
    events = []
    cudart = mock.Mock()
    cudart.cudaHostRegister = lambda address, size, _: events.append(("pin", address, size)) or 0
    cudart.cudaHostUnregister = lambda address: events.append(("unpin", address))
    with (
        mock.patch.object(torch.cuda, "cudart", lambda: cudart),
        mock.patch.object(torch.cuda, "synchronize", lambda: events.append("wait")),
    ):
        view = pinned.allocate(size)[:8].view(torch.float32)
        address = view.data_ptr()
        gc.collect()
        assert view.fill_(1).sum() == 2 and events == [("pin", address, size)]
        del view
        assert events[1:] == ["wait", ("unpin", address)]

        cudart.cudaHostRegister = lambda *_: 2
        with pytest.raises(UserError, match="more host memory"):
            pinned.allocate(size)
