"""Megatron on the CPU trains, and hands its weights to an engine on the pretend H100."""

import pytest

from megarl.config import load_config
from tests.h100 import remote
from tests.support.families import write_family
from tests.support.runs import assert_fresh_tokens_agree, step_metrics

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
    folder = tmp_path / "model"
    return lambda family, **sizes: write_family(folder, family, num_hidden_layers=2, **sizes)


def failures(world, name, keys):
    """Run one of the selftest's checks, and return the measures that are out of their limits."""
    from megarl.diagnostics.selftest import checks

    measures = getattr(checks, name)(load_config(None, [*KEYS, *keys]), world)
    return [measure for measure in measures if not measure.holds]


def train(world, keys):
    import megarl
    from megarl.distributed.runtime import sharing

    rows = [{"prompt": f"Question {number}?"} for number in range(8)]
    with sharing(world):
        config = load_config(None, [*KEYS, *keys])
        megarl.train(config, rows, reward=lambda solution_str, **_: solution_str.count("a"))


def test_routing_replay_at_engine_tp2(h100s, write):
    folder = write("qwen3_moe", moe_intermediate_size=32)
    keys = [f"model.path={folder}", "actor.routing_replay=true"]
    layout = ["rollout.tensor_parallel=2", "actor.pipeline_parallel=2"]
    assert h100s(2).run(failures, "routing_replay", keys + layout, timeout=600) == [[], []]


@pytest.mark.parametrize("keeps_kv", [False, True])
def test_a_run_with_partial_rollout_and_routing_replay(h100s, write, tmp_path, keeps_kv):
    """The real step loop stops vLLM with a batch in flight, and carries routes over a reload.

    The weights stay as they are, so that the trainer's routers can confirm older routes too.
    """
    keys = [
        f"model.path={write('qwen3_moe', moe_intermediate_size=32)}",
        f"trainer.output_dir={tmp_path / 'run'}",
        f"rollout.partial.keep_kv={keeps_kv}",
        f"rollout.sleep={not keeps_kv}",
        *("rollout.partial.mode=stop", "rollout.partial.oversample=2", "rollout.n=2"),
        *("rollout.max_response_length=10", "data.batch_size=1", "trainer.steps=3"),
        *("actor.routing_replay=true", "actor.lr=0", "trainer.save_every=0"),
    ]
    h100s(1).run(train, keys, timeout=600)
    steps = step_metrics(tmp_path / "run")
    assert any(step["partial/stale_token_ratio"] for step in steps)
    assert_fresh_tokens_agree(tmp_path / "run", 1e-3, "training/fresh_probs_diff_mean")
    for step in steps:
        assert step["moe/routed_tokens"] == 1 and step["moe/routed_differently"] == 0
        assert step["moe/router_disagreement"] < 0.15


def test_lora_before_and_after_an_update(h100s, write):
    keys = [f"model.path={write('qwen3')}", "model.lora.rank=8"]
    assert h100s(1).run(failures, "engine", keys, timeout=600) == [[]]


def test_a_family_without_a_file_proves_itself(h100s, model_folder, tmp_path):
    """Phi runs on vLLM's transformers backend. The engine sleeps after its rehearsal."""
    keys = [f"model.path={model_folder('phi')}", f"trainer.output_dir={tmp_path}", "actor.lr=1e-3"]
    keys += ["rollout.n=2", "data.batch_size=2", "trainer.steps=2", "trainer.save_every=0"]
    h100s(1).run(train, keys, timeout=600)
    assert_fresh_tokens_agree(tmp_path, 1e-3, "training/fresh_probs_diff_mean")
