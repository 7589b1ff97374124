"""Megatron on the CPU trains, and hands its weights to an engine on the pretend H100."""

import pytest

from megarl.config import load_config
from tests.h100 import remote
from tests.support.families import write_family

pytestmark = pytest.mark.slow
KEYS = [
    *remote.KEYS,
    "rollout.engine_kwargs.max_num_seqs=16",
    "rollout.engine_kwargs.max_num_batched_tokens=256",
    "rollout.max_response_length=4",
    "rollout.max_total_length=128",
    "actor.lr=1e-2",
]


@pytest.fixture
def write(tmp_path):
    return lambda family, **sizes: write_family(tmp_path, family, num_hidden_layers=2, **sizes)


def failures(world, name, keys):
    """Run one of the selftest's checks, and return the measures that are out of their limits."""
    from megarl.diagnostics.selftest import checks

    measures = getattr(checks, name)(load_config(None, [*KEYS, *keys]), world)
    return [measure for measure in measures if not measure.holds]


def test_routing_replay_at_engine_tp2(h100s, write):
    folder = write("qwen3_moe", moe_intermediate_size=32)
    keys = [f"model.path={folder}", "actor.routing_replay=true"]
    layout = ["rollout.tensor_parallel=2", "actor.pipeline_parallel=2"]
    assert h100s(2).run(failures, "routing_replay", keys + layout, timeout=600) == [[], []]


def test_lora_before_and_after_an_update(h100s, write):
    keys = [f"model.path={write('qwen3')}", "model.lora.rank=8"]
    assert h100s(1).run(failures, "engine", keys, timeout=600) == [[]]
