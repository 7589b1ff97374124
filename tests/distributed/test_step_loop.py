"""The real loop, scheduler, status sync and commands on four ranks, around a scripted engine."""

import math
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megarl.envs.single_turn import SingleTurn
from megarl.rollout.cost_model import Cost
from megarl.rollout.replica import Command, Request
from megarl.rollout.simulation import Simulation
from megarl.utils.errors import UserError
from tests.support import scripted
from tests.support.scripted import LIMIT, STOP, N, ScriptedEngine, mesh_of, scripted_stream

STOP_MODE = ["rollout.partial.mode=stop", "rollout.partial.oversample=2", "data.batch_size=2"]
LONG_TAIL = [2, 3, 40, 1, 2, 3, 5, 16, 1, 4, 2, 4, 15]


def roll_out(world, tp, overrides, lengths, constant=(False,), steps=5, delays=(0, 0, 0, 0)):
    engine = ScriptedEngine(lengths, delays[world.rank])
    stream = scripted_stream(mesh_of(world, tp), engine, overrides, constant)
    batches = []
    for version in range(steps):
        engine.version = version
        try:
            batches.append(stream.next_batch(version))
        except UserError as error:
            assert tp == 1, "its peers would go on waiting"
            return str(error)
    return {
        "batches": batches,
        "carried": stream.runner.groups,
        "scheduler": stream.scheduler,
        "tuner": stream.tuner and stream.tuner.state,
        "log": engine.log,
        "produced": engine.produced,
    }


def roll_out_in_line(world, most_running, *arguments):
    """Episodes wait for their turn, as those of agent programs do."""
    with mock.patch.object(SingleTurn, "most_running_episodes", most_running):
        return roll_out(world, *arguments)


def assert_exact(episode, length):
    """One stop at most, one budget, and each log-prob beside its token and its version."""
    sampled, sample = episode.sampled, episode.sequence
    assert len(sample.tokens) == len(sample.logprobs) == len(sample.versions) == sampled + 2
    assert sampled == min(length, LIMIT)
    assert episode.finish == ("stop" if length <= LIMIT else "length")
    assert (sample.tokens[-1] == STOP) == (length <= LIMIT)
    assert sample.versions == sorted(sample.versions)
    expected = [scripted.log_prob(v, i) for i, v in enumerate(sample.versions[2:], 1)]
    assert sample.logprobs == [0, 0, *expected]


@settings(max_examples=50)
@given(
    tp=st.sampled_from([1, 2, 4]),
    mode=st.sampled_from(["none", "stop", "budget"]),
    batch=st.integers(1, 5),
    max_age=st.integers(0, 3),
    oversample=st.sampled_from([1, 1.25, 2, 4, "auto"]),
    extra=st.sampled_from(["", "rollout.deterministic=true", "rollout.partial.keep_kv=true"]),
    lengths=st.lists(st.sampled_from([1, 2, 3, 5, 15, 16, 17, 40]), min_size=4, max_size=13),
    constant=st.none() | st.lists(st.booleans(), max_size=3).map(lambda some: [*some, False]),
    most_running=st.none() | st.integers(1, 5),
)
def test_every_group_is_accounted_for(
    ranks, tp, mode, batch, max_age, oversample, extra, lengths, constant, most_running
):
    def is_dropped(group):
        scores = {min(scripted.scripted_length(lengths, group, i), LIMIT) for i in range(N)}
        return bool(constant) and (constant[group % len(constant)] or len(scores) == 1)

    assume(not all(map(is_dropped, range(60))))
    overrides = [
        f"data.batch_size={batch}",
        f"rollout.partial.mode={mode}",
        f"rollout.partial.max_age={max_age}",
        f"rollout.partial.oversample={oversample}",
        f"algorithm.filter_groups={bool(constant)}",
        "algorithm.max_dropped_batches=1000",
        *filter(None, [extra]),
    ]
    arguments = (tp, overrides, lengths, constant or [False])
    results = ranks(4).run(roll_out_in_line, most_running, *arguments)
    leaders, scheduler = results[::tp], results[0]["scheduler"]

    trained = []
    for version, batches in enumerate(zip(*(r["batches"] for r in results), strict=True)):
        summaries = batches[0].summaries
        assert all(other.summaries == summaries for other in batches)
        groups = sorted({s.group for s in summaries})
        assert len(groups) == batch and len(summaries) == batch * N
        trained += groups
        for summary in summaries:
            assert [r for r, b in enumerate(batches) if summary.id in b.episodes] == [
                summary.owner_rank
            ]
            sample = batches[summary.owner_rank].episodes[summary.id]
            assert_exact(sample, scripted.scripted_length(lengths, *summary.id))
            assert version - sample.sequence.versions[2] <= (0 if mode == "none" else max_age)

    carried = [group for leader in leaders for group in leader["carried"]]
    assert sorted(carried) == list(scheduler.entries)
    assert len(set(trained + carried)) == len(trained + carried)
    missing = set(range(scheduler.tasks[0].cursor)) - set(trained + carried)
    assert all(map(is_dropped, missing)) and not any(map(is_dropped, trained))
    assert len(missing) == sum(b.metrics["filter/dropped_groups"] for b in results[0]["batches"])
    if not constant:  # no token is generated twice, and none is lost
        samples = [s for r in leaders for b in r["batches"] for s in b.episodes.values()]
        samples += [s for r in leaders for g in r["carried"].values() for s in g.episodes]
        assert sum(r["produced"] for r in leaders) == sum(s.sampled for s in samples)
    for rank, result in enumerate(results):
        assert result["log"] == results[rank // tp * tp]["log"]


def test_a_slow_replica_does_not_hold_up_the_others(ranks):
    overrides = [*STOP_MODE, "data.batch_size=4", "rollout.partial.max_age=9"]
    results = ranks(4).run(roll_out, 1, overrides, [16], steps=1, delays=(0.1, 0, 0, 0))
    steps = [result["log"].count(("step", None)) for result in results]
    assert steps[0] < LIMIT <= min(steps[1:])


def test_peers_get_identical_commands_whatever_their_clocks(ranks):
    results = ranks(4).run(roll_out, 2, STOP_MODE, LONG_TAIL, delays=(0, 0.003, 0.002, 0))
    assert results[0]["log"] == results[1]["log"] != results[2]["log"] == results[3]["log"]
    assert any(kind == "abort" for result in results for kind, _ in result["log"])


def test_every_rank_tunes_alike_whatever_its_own_clock(ranks):
    overrides = [*STOP_MODE, "rollout.partial.oversample=auto", "rollout.partial.max_age=4"]
    results = ranks(4).run(roll_out, 2, overrides, LONG_TAIL, delays=(0.002, 0, 0.004, 0.004))
    assert all(result["tuner"] == results[0]["tuner"] for result in results)
    chosen = {tuple(b.metrics["partial/oversample"] for b in r["batches"]) for r in results}
    assert len(chosen) == 1 and results[0]["tuner"].cost[0] > 0


@pytest.mark.parametrize("mode", ["none", "stop", "budget"])
@pytest.mark.parametrize("keep_kv", [False, True])
def test_the_simulator_takes_the_steps_that_the_loop_takes(ranks, mode, keep_kv):
    overrides = [*STOP_MODE, f"rollout.partial.mode={mode}", f"rollout.partial.keep_kv={keep_kv}"]
    lengths, constant = [2, 3, 14, 1, 2, 3, 5, 16, 1, 4, 2, 4, 15], [False] * 12 + [True]
    (real,) = ranks(1).run(roll_out, 1, [*overrides, "algorithm.name=dapo"], lengths, constant, 9)
    groups = [[2, *(scripted.scripted_length(lengths, g, i) for i in range(N))] for g in range(13)]
    simulation = Simulation(real["scheduler"].rules, 1, groups, Cost(1, 0, 0, 0), keep_kv)
    simulation.constant, simulation.step_budget = {12}, math.ceil(LIMIT / 3)
    steps = list(simulation.steps(9))
    assert sum(step.seconds for step in steps) == real["log"].count(("step", None))
    for step, batch in zip(steps, real["batches"], strict=True):
        assert step.groups == sorted({summary.group for summary in batch.summaries})
        assert step.stale_tokens == sum(summary.stale for summary in batch.summaries)
        assert step.dropped == list(batch.dropped)


def test_prompts_that_keep_being_dropped_are_mostly_skipped(ranks):
    def counts(*overrides):
        overrides = ["algorithm.name=dapo", "data.batch_size=2", *overrides]
        constant = [True, False, True, True]
        result = ranks(4).run(roll_out, 2, overrides, [1, 2, 3], constant, steps=10)[2]
        metrics = [batch.metrics for batch in result["batches"]]
        assert [s.group for b in result["batches"] for s in b.summaries[::N]] == [*range(1, 80, 4)]
        dropped = sum(m["filter/dropped_groups"] for m in metrics)
        assert sum(m["filter/dropped_tokens"] for m in metrics) == 6 * dropped
        return dropped, metrics

    dropped, metrics = counts("algorithm.skip_constant_prompts=true")
    assert dropped + sum(m["filter/skipped_prompts"] for m in metrics) == counts()[0] == 58
    assert 6 < dropped < 20
    assert counts("algorithm.skip_constant_prompts=true", "algorithm.retry_probability=1")[0] == 58


@pytest.mark.parametrize("oversample", [2, "auto"])
def test_a_deterministic_run_ignores_the_clock(ranks, oversample):
    def outcome(delays):
        overrides = [*STOP_MODE, "rollout.deterministic=true"]
        overrides += [f"rollout.partial.oversample={oversample}"]
        overrides += ["rollout.partial.max_stale_ratio=0.9"] * (oversample == "auto")
        results = ranks(4).run(roll_out, 1, overrides, LONG_TAIL, delays=delays)
        return [[batch.episodes for batch in result["batches"]] for result in results]

    first = outcome((0.004, 0, 0, 0))
    assert first == outcome((0, 0, 0.004, 0.001))
    samples = [sample for rank in first for held in rank for sample in held.values()]
    assert any(len(set(sample.sequence.versions)) > 2 for sample in samples)


def test_a_budget_caps_all_groups_but_those_that_the_batch_needs(ranks):
    overrides = [*STOP_MODE, "rollout.partial.mode=budget", "rollout.partial.max_age=2"]
    result = ranks(4).run(roll_out, 4, overrides, [16], steps=1)[0]
    assert {s.group for s in result["batches"][0].summaries} == {0, 1}
    carried = [s.sampled for group in result["carried"].values() for s in group.episodes]
    assert carried == [math.ceil(LIMIT / 3)] * 2 * N


def test_carried_samples_go_on_first(ranks):
    log = ranks(4).run(roll_out, 4, STOP_MODE, LONG_TAIL, steps=2)[0]["log"]
    second_step = log[log.index(("clear", None)) :]
    groups = [request.tokens[1] for kind, request in second_step if kind == "add"]
    assert groups == sorted(groups) and groups[0] == 0


def test_kept_requests_stay_in_the_engine(ranks):
    result = ranks(4).run(roll_out, 4, [*STOP_MODE, "rollout.partial.keep_kv=true"], LONG_TAIL)[0]
    assert {kind for kind, _ in result["log"]} == {"add", "step"}
    assert all(len(request.tokens) == 2 for kind, request in result["log"] if kind == "add")
    summaries = [s for batch in result["batches"] for s in batch.summaries]
    assert any(s.stale for s in summaries) and not any(s.fresh_cache for s in summaries if s.stale)


@pytest.mark.parametrize("mode", ["none", "stop", "budget"])
def test_a_reward_that_never_varies_ends_with_the_counts(ranks, mode):
    overrides = ["algorithm.name=dapo", "data.batch_size=2", f"rollout.partial.mode={mode}"]
    (message,) = set(ranks(4).run(roll_out, 1, overrides, LONG_TAIL, [True]))
    assert "cannot fill step 1: it dropped 2" in message and "accepted 0 of the 2" in message


def diverge(world):
    engine = ScriptedEngine([2], fill=world.rank + 10)
    try:
        worker = scripted_stream(mesh_of(world, 2), engine, ["data.batch_size=1"]).worker
        if world.rank == 1:
            worker.replica.follow()
        else:
            worker.replica.command(Command(add=[Request("0", [0, 0], 9, 1, (), 0, 0)], steps=1))
            worker.replica.command(Command(stop=True))
    except RuntimeError as error:
        return str(error)


def test_a_peer_that_diverges_raises(ranks):
    assert ranks(2).run(diverge) == [
        None,
        "this rank's engine sampled other tokens than its leader's",
    ]


def test_the_score_before_the_filter_counts_dropped_groups(ranks):
    overrides = ["algorithm.name=dapo", "data.batch_size=1"]
    (batch,) = ranks(4).run(roll_out, 1, overrides, [2, 4, 6], [True, False], steps=1)[0]["batches"]
    assert [s.score.value for s in batch.summaries] == [2, 4, 6]
    assert batch.metrics["filter/score_before_filter"] == 2
