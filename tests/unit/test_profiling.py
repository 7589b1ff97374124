"""The trace of a profiled step, on a clock that the test moves."""

import json
from types import SimpleNamespace

import pytest
import torch

from megarl.observability import profiling


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def world():
    return SimpleNamespace(rank=3, on_progress=None, say=print)


def spans_in(file):
    events = json.loads(file.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "user_annotation"]


def lies_within(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_a_long_phase_is_whole_and_has_operators_only_in_its_windows(clock, world, tmp_path):
    with profiling.profiled(world, 2, [2], tmp_path), profiling.phase("step"):
        with profiling.phase("gen"):
            for _ in range(800):
                world.on_progress()
                with torch.profiler.record_function(f"at {clock.now}"):
                    clock.now += 0.25
        with profiling.phase("update_actor"), torch.profiler.record_function("update"):
            pass

    spans = {span["name"]: span for span in spans_in(tmp_path / "step_2.rank_3.json")}
    recorded = [float(name.removeprefix("at ")) for name in spans if name.startswith("at ")]
    assert sorted(recorded) == [t + dt for t in (0, 2, 10, 42, 170) for dt in (0, 0.25)]
    assert lies_within(spans["at 170.25"], spans["gen"])
    assert lies_within(spans["update"], spans["update_actor"])
    assert lies_within(spans["gen"], spans["step"])
    assert not lies_within(spans["update_actor"], spans["gen"])


def test_the_calls_of_one_phase_share_its_windows(clock, world, tmp_path):
    @profiling.phase("forward_backward")
    def micro_batch():
        with torch.profiler.record_function("work"):
            clock.now += 1

    with profiling.profiled(world, 1, [1], tmp_path):
        for _ in range(100):
            micro_batch()
    names = [span["name"] for span in spans_in(tmp_path / "step_1.rank_3.json")]
    assert names.count("forward_backward") == 100 and names.count("work") == 4


def test_other_steps_run_no_profiler(world, tmp_path):
    with profiling.profiled(world, 1, [2], tmp_path / "profiles"), profiling.phase("step"):
        assert not torch.autograd._profiler_enabled() and world.on_progress is None
    assert not (tmp_path / "profiles").exists()


def test_a_step_that_fails_between_two_windows_has_its_trace(clock, world, tmp_path):
    with (
        pytest.raises(MemoryError),
        profiling.profiled(world, 1, [1], tmp_path),
        profiling.phase("gen"),
    ):
        clock.now += 1
        world.on_progress()
        raise MemoryError
    assert not torch.autograd._profiler_enabled() and world.on_progress is None
    assert [span["name"] for span in spans_in(tmp_path / "step_1.rank_3.json")] == ["gen"]


def test_steps_that_the_job_will_not_take_are_named():
    assert not profiling.unreached_steps([4, 9], done_steps=3, steps=9)
    (note,) = profiling.unreached_steps([3, 4, 10], done_steps=3, steps=9)
    assert note == "trainer.profile_steps: no trace of 3, 10, as this job takes steps 4 to 9"
