"""`megarl selftest`."""

import contextlib
import io
import json
import re
from unittest import mock

import numpy as np
import pytest

from megarl.config import ActorConfig, load_config
from megarl.utils.errors import UserError
from megarl.weight_sync import WeightSync
from tests.support.runs import forget_parallel_state


def selftest(world, keys):
    from megarl.cli import selftest

    forget_parallel_state()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        selftest.run(load_config(None, keys), world)
    return output.getvalue()


def test_it_passes_on_two_ranks(ranks, tmp_path):
    output, _ = ranks(2).run(selftest, [f"trainer.output_dir={tmp_path}", "actor.lr=1"])
    assert [path.name for path in tmp_path.iterdir()] == ["selftest.json"]
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert report["passed"] and {"torch", "megatron-core"} < report["versions"].keys()
    assert output.count("\nok    ") == len(report["checks"]) == 15
    assert "selftest does not use actor.lr" in output
    for part in ("TP2 x PP1", "PP2", "interleaved", "CP2", "EP2", "engine TP2", "resume", "stop"):
        assert part in output
    assert "routing replay (qwen3_moe, engine TP2)" in output and "LoRA" in output


def swapped_gate_and_up():
    """Trainer and engine then agree with each other, so only transformers can tell."""
    from megarl.models.reader import WeightReader

    def read(reader, name, part):
        swap = {"gate_proj": "up_proj", "up_proj": "gate_proj"}
        return original(reader, ".".join(swap.get(word, word) for word in name.split(".")), part)

    original = WeightReader.read
    return mock.patch.object(WeightReader, "read", read)


def stale_engine():
    return mock.patch.object(WeightSync, "weights_changed")


def shifted_routes():
    from megarl.rollout.engine import VllmEngine

    def shifted(engine, routes):
        return np.roll(original(engine, routes), 1, axis=0)

    original = VllmEngine._of_expert_layers
    return mock.patch.object(VllmEngine, "_of_expert_layers", shifted)


def record_with(world, fault, check, folder):
    from megarl.diagnostics.selftest import runner
    from megarl.diagnostics.selftest.suite import Suite

    forget_parallel_state()
    with runner.random_models(world, folder, ActorConfig(), 1, ["qwen3", "qwen3_moe"]) as models:
        (found,) = [c for c in Suite({}, 1, models).checks() if c.name.startswith(check)]
        with fault():
            return runner.line_of(runner.run_check(found, world))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check", "measure", "key"),
    [
        (shifted_routes, "routing replay", "routers that disagree", "actor.routing_replay=false"),
        (stale_engine, "LoRA", "after it", "model.lora.rank=0"),
    ],
)
def test_a_failure_names_the_key_that_avoids_it(ranks, tmp_path, fault, check, measure, key):
    (line,) = ranks(1).run(record_with, fault, check, tmp_path)
    assert re.search(rf"^FAIL.*{measure} \S+ \(must be at most", line) and key in line


def two_checks_with(world, fault, keys):
    from megarl.diagnostics.selftest.suite import Suite

    def checks(suite):
        return next(suite._gradients()), next(suite._engines())

    with fault(), mock.patch.object(Suite, "checks", checks), pytest.raises(UserError) as error:
        selftest(world, keys)
    return str(error.value)


@pytest.mark.parametrize(
    ("fault", "failing"), [(swapped_gate_and_up, "trainer"), (stale_engine, "engine")]
)
def test_it_fails_for_a_planted_fault(ranks, tmp_path, fault, failing):
    (message,) = ranks(1).run(two_checks_with, fault, [f"trainer.output_dir={tmp_path}"])
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert [c["name"].split()[0] for c in report["checks"] if not c["passed"]] == [failing]
    assert not report["passed"] and "1 of 2 checks failed" in message
