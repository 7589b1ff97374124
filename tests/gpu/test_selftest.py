"""The checks of `megarl selftest` on GPUs, at each number of ranks that the node has."""

import pytest

from megarl.config import ActorConfig
from megarl.diagnostics.selftest import runner
from megarl.diagnostics.selftest.suite import Suite
from tests.distributed.layouts import at

pytestmark = pytest.mark.gpu


def lines_of(world, folder, with_engine):
    with runner.random_models(world, folder, ActorConfig(), 1, ["qwen3", "qwen3_moe"]) as models:
        checks = [
            c for c in Suite({}, world.size, models).checks() if c.needs_engine == with_engine
        ]
        return [runner.line_of(runner.run_check(check, world)) for check in checks]


@pytest.mark.parametrize("with_engine", [False, pytest.param(True, marks=pytest.mark.vllm)])
@at("one", "DP2", "TP2xDP2")
def test_selftest(ranks, layout, tmp_path, with_engine):
    lines = ranks(layout[0]).run(lines_of, tmp_path, with_engine, timeout=1800)[0]
    print(*lines, sep="\n")
    assert lines and all(line.startswith("ok") for line in lines)
