"""What can be checked of the GPU path without a GPU."""

from unittest import mock

from megarl.distributed import device
from megarl.weight_sync.colocated import ColocatedWeightSync


def handover(sleeps, offloads):
    log = mock.Mock()
    log.actor.weights = lambda: "weights"
    return log, ColocatedWeightSync(log.actor, sleeps, offloads, [log.reference], log.engine)


def test_the_order_of_the_handover():
    log, memory = handover(sleeps=True, offloads=True)
    with mock.patch.object(device, "release_cached_memory", log.release):
        for step in (memory.to_trainer, memory.to_engine, memory.to_engine, memory.to_trainer):
            step()
    call = mock.call
    assert log.mock_calls == [
        call.actor.offload(weights=False),
        call.reference.offload(weights=True),
        call.release(),
        call.engine.wake("weights"),
        call.engine.load_weights("weights"),
        call.actor.offload(weights=True),
        call.release(),
        call.engine.wake("kv_cache"),
        call.engine.sleep(),
        call.actor.reload(),
        call.reference.reload(),
    ]


def test_without_sleep_or_offload_only_the_weights_move():
    log, memory = handover(sleeps=False, offloads=False)
    memory.to_engine()
    assert log.mock_calls == [mock.call.engine.load_weights("weights")]


def test_weights_move_again_only_after_they_have_changed():
    log, memory = handover(sleeps=False, offloads=False)
    for step in (memory.to_engine, memory.to_trainer, memory.to_engine):
        step()
    assert log.engine.load_weights.call_count == 1
    for step in (memory.weights_changed, memory.to_engine):
        step()
    assert log.engine.load_weights.call_count == 2
