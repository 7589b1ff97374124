"""Admission and the dealing of groups in the real loop, around engines with small paged caches."""

import pickle
import random
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.envs.base import Environment
from megarl.rollout import cache_forecast
from megarl.rollout.caution import CPU_PREFILL_COST, GPU_PREFILL_COST
from megarl.rollout.cost_model import Cost
from megarl.rollout.dealer import Dealer, can_move, give_away, take_over
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.replica import Delta
from megarl.rollout.simulation import Simulation
from megarl.types import NOT_SAMPLED
from tests.distributed.test_step_loop import assert_exact
from tests.support.paged import PagedEngine
from tests.support.scripted import FILL, N, mesh_of, scripted_length, scripted_stream

LOCKSTEP = "rollout.deterministic=true"
# Lengths as those of a model that ends an answer with the same chance at every token.
_rng = random.Random(0)
GEOMETRIC = [min(1 + int(_rng.expovariate(1 / 60)), 400) for _ in range(3001)]
WIDE = {"n": 8, "limit": 400, "prompt_length": 24}


def stream_on(world, overrides, lengths, tokens, tp=1, block=4, **shape):
    engine = PagedEngine(lengths, cache_size=CacheSize(tokens, block))
    engine.n = shape.get("n", N)
    engine.prompt_length = shape.get("prompt_length", 2)
    return engine, scripted_stream(mesh_of(world, tp), engine, overrides, **shape)


def roll_out(world, overrides, lengths, tokens, steps, **options):
    """`tokens` has the capacity of each rank's cache."""
    engine, stream = stream_on(world, overrides, lengths, tokens[world.rank], **options)
    batches = []
    for version in range(steps):
        engine.version = version
        batches.append(stream.next_batch(version))
    return {
        "batches": batches,
        "carried": stream.runner.groups,
        "entries": stream.scheduler.entries,
        "rules": stream.scheduler.rules,
        "produced": engine.produced,
        "log": engine.log,
    }


def total(result, metric):
    return sum(batch.metrics[f"engine/{metric}"] for batch in result["batches"])


@settings(max_examples=20)
@given(
    tp=st.sampled_from([1, 1, 2]),
    mode=st.sampled_from(["none", "stop", "budget"]),
    batch=st.integers(1, 9),
    max_age=st.integers(1, 3),
    oversample=st.sampled_from([1, 2, 4, "auto"]),
    extra=st.sampled_from([[], [LOCKSTEP], ["rollout.partial.keep_kv=true"]]),
    lengths=st.lists(st.sampled_from([1, 2, 3, 5, 15, 16, 17, 40]), min_size=4, max_size=13),
    tokens=st.lists(st.sampled_from([20, 32, 60, 200]), min_size=4, max_size=4),
)
def test_no_token_is_lost_or_sampled_twice(
    ranks, tp, mode, batch, max_age, oversample, extra, lengths, tokens
):
    """The smallest of these caches holds just one sequence."""
    overrides = [f"data.batch_size={batch}", f"rollout.partial.mode={mode}", *extra]
    overrides += [f"rollout.partial.max_age={max_age}", f"rollout.partial.oversample={oversample}"]
    tokens = [tokens[rank // tp] for rank in range(4)]
    results = ranks(4).run(roll_out, overrides, lengths, tokens, 4, tp=tp)
    assert_accounted_for(results[::tp], lengths, batch, 0 if mode == "none" else max_age)
    assert all(
        result["log"] == results[rank // tp * tp]["log"] for rank, result in enumerate(results)
    )


def assert_accounted_for(leaders, lengths, batch, max_age):
    groups = []
    sampled = 0
    for replica, leader in enumerate(leaders):
        for version, rollout in enumerate(leader["batches"]):
            assert len(rollout.summaries) == batch * N
            groups += [group.id for group in rollout.groups]
            for id, episode in rollout.episodes.items():
                assert_exact(episode, scripted_length(lengths, *id))
                assert version - episode.sequence.versions[2] <= max_age
                sampled += episode.sampled
        for group in leader["carried"].values():
            assert leader["entries"][group.id].replica == replica
            groups.append(group.id)
            sampled += sum(episode.sampled for episode in group.episodes)
    assert sorted(groups) == list(range(len(groups)))
    assert sum(leader["produced"] for leader in leaders) == sampled


def without_admission(world, *args, **options):
    """The engine's cache is as small, but megarl is told that it is huge."""
    engine, stream = stream_on(world, *args, **options)
    engine.real_tokens = engine.cache_size.tokens
    engine.cache_size = engine.cache_size._replace(tokens=1e12)
    return {"batches": [stream.next_batch(version) for version in range(6)]}


def test_admission_saves_most_of_the_second_prefills_for_few_more_steps(ranks):
    keys = ["data.batch_size=16"]
    (before,) = ranks(1).run(without_admission, keys, GEOMETRIC, 1536, block=16, **WIDE)
    (after,) = ranks(1).run(roll_out, keys, GEOMETRIC, [1536], 6, block=16, **WIDE)
    summaries = [summary for batch in after["batches"] for summary in batch.summaries]
    needed = sum(s.length - 1 - (16 if s.index else 0) for s in summaries)
    assert 5.5 < needed / 6 / 1536 < 6.5
    assert total(before, "computed_tokens") > 1.3 * needed
    assert total(after, "computed_tokens") < 1.15 * needed
    assert total(after, "steps") < 1.1 * total(before, "steps")


def with_an_ample_cache(world, tokens):
    forecast = cache_forecast.room_needed
    calls = []
    cache_forecast.room_needed = lambda *args: calls.append(args) or forecast(*args)
    try:
        result = roll_out(world, ["data.batch_size=8", LOCKSTEP], [3, 9, 2, 5], [tokens] * 2, 2)
    finally:
        cache_forecast.room_needed = forecast
    kinds = [kind for kind, _ in result["log"]]
    return len(calls), kinds.index("step"), kinds.count("step")


def test_a_cache_for_the_longest_answers_needs_no_forecast_and_delays_nothing(ranks):
    worst_case = 4 * N * 20
    assert ranks(2).run(with_an_ample_cache, worst_case) == [(0, 4 * N, 2 * 9)] * 2
    assert any(calls > 0 for calls, _, _ in ranks(2).run(with_an_ample_cache, worst_case - 4))


def idle_rounds(world, overrides, lengths, tokens, steps):
    """Note at each status round whether this replica is idle, and the groups that only wait."""
    engine, stream = stream_on(world, overrides, lengths, tokens[world.rank])
    rounds = []
    deal = Dealer.deal

    def noting(dealer, *args, **kwargs):
        plan = deal(dealer, *args, **kwargs)
        runner = stream.runner
        groups = {request.tokens[1] for request in runner.turns.unsent.values()}
        unstarted = groups - {request.tokens[1] for request, _ in engine.running.values()}
        waiting = stream.scheduler.waiting + len(unstarted) * bool(engine.running)
        if not plan.stop:
            rounds.append((not runner.is_decoding, waiting))
        return plan

    Dealer.deal = noting
    try:
        batches = [stream.next_batch(version) for version in range(steps)]
    finally:
        Dealer.deal = deal
    return {"rounds": rounds, "batches": batches}


def test_neither_of_two_replicas_idles_while_a_group_waits(ranks):
    """Dealt in turn, all long groups would go to the first replica."""
    lengths = [16] * N + [2] * N
    results = ranks(2).run(idle_rounds, ["data.batch_size=16", LOCKSTEP], lengths, [60, 60], 2)
    rounds = list(zip(*(result["rounds"] for result in results), strict=True))
    assert sum(a[1] > 0 for a, _ in rounds) > 20
    assert not any((a[0] or b[0]) and (a[1] or b[1]) for a, b in rounds)
    for result in results:
        long_groups = [g.id for batch in result["batches"] for g in batch.groups if g.id % 2 == 0]
        assert 7 <= len(long_groups) <= 9


def after_a_shrunken_cache(world, overrides):
    """The first replica's cache shrinks after one step, so that its carried groups must wait."""
    engine, stream = stream_on(world, overrides, [16, 11, 14, 2], 2000)
    stream.worker.lockstep = True  # or a quick first replica could finish all on its own
    batches = [stream.next_batch(0)]
    held = {id: pickle.loads(pickle.dumps(g.episodes)) for id, g in stream.runner.groups.items()}
    if world.rank == 0:
        engine.cache_size = CacheSize(20, 4)
    for version in (1, 2):
        engine.version = version
        batches.append(stream.next_batch(version))
    result = {"batches": batches, "carried": stream.runner.groups, "held": held}
    return result | {"entries": stream.scheduler.entries, "produced": engine.produced}


@pytest.mark.parametrize("extra", [[], ["rollout.partial.keep_kv=true"]])
def test_a_carried_group_goes_on_at_a_replica_with_room(ranks, extra):
    keys = ["data.batch_size=4", "rollout.partial.mode=budget", "rollout.partial.oversample=3"]
    first, second = ranks(2).run(after_a_shrunken_cache, [*keys, *extra])
    assert_accounted_for([first, second], [16, 11, 14, 2], batch=4, max_age=2)
    trained = [group for batch in second["batches"][1:] for group in batch.groups]
    moved = [group for group in trained if group.id in first["held"]]
    assert 0 < len(moved) <= total(second, "moved_groups")
    for group in moved:
        for before, after in zip(first["held"][group.id], group.episodes, strict=True):
            begun = before.sequence.logprobs
            assert len(begun) > 2 and after.sequence.logprobs[: len(begun)] == begun


def resumed_after(world, overrides, stops_at):
    """Run six steps. Before step `stops_at` all is rebuilt from what a checkpoint stores."""
    tokens = [120, 200][world.rank]
    options = {"block": 8, "limit": 100}
    engine, stream = stream_on(world, overrides, GEOMETRIC, tokens, **options)
    batches = []
    for version in range(6):
        if version == stops_at:
            state, parts = pickle.loads(pickle.dumps(stream.snapshot()))
            engine, stream = stream_on(world, overrides, GEOMETRIC, tokens, **options)
            stream.restore(state, parts.__getitem__)
        engine.version = version
        rollout = stream.next_batch(version)
        counts = {name: value for name, value in rollout.metrics.items() if "engine/" in name}
        batches.append((counts, [episode.sequence for episode in rollout.episodes.values()]))
    return batches


@pytest.mark.parametrize(("mode", "oversample"), [("stop", "auto"), ("budget", 3)])
def test_a_deterministic_run_repeats_across_a_resume(ranks, mode, oversample):
    keys = ["data.batch_size=6", f"rollout.partial.mode={mode}", LOCKSTEP]
    keys.append(f"rollout.partial.oversample={oversample}")
    whole = ranks(2).run(resumed_after, keys, None)
    assert ranks(2).run(resumed_after, keys, 3) == whole
    assert mode == "stop" or any(counts["engine/moved_groups"] for counts, _ in whole[0][3:])


class TwoTurns(Environment):
    """Replies to the first turn with one token, after `delay` steps of its engine."""

    def __init__(self, setup, engine, delay):
        super().__init__(setup)
        self.engine = engine
        self.delay = delay
        self.replies = []

    async def play(self, play):
        await play.turn()
        reply = Future()
        self.replies.append((self.engine.cache_use.steps + self.delay, reply))
        await play.wait(reply)
        play.episode.sequence.extend([FILL], [0.0], NOT_SAMPLED)
        await play.turn()

    def reply(self):
        """Send the replies that are due, which are all of them if the engine has nothing to do."""
        for due, reply in self.replies:
            if not reply.done() and (due <= self.engine.cache_use.steps or not self.engine.busy):
                reply.set_result(None)


def with_two_turns(world, told, prefill_cost=CPU_PREFILL_COST):
    """The second turn runs to the limit of 64 tokens."""
    lengths = [20 + length % 30 for length in GEOMETRIC]
    engine, stream = stream_on(world, ["data.batch_size=96"], lengths, told, block=4, limit=64)
    engine.real_tokens = 4096
    stream.worker.prefill_cost = prefill_cost
    (task,) = stream.runner.tasks
    task.environment = TwoTurns(task.environment.setup, engine, delay=12)
    step = engine.step

    def replying_step():
        deltas = step()
        task.environment.reply()
        return deltas

    engine.step = replying_step
    collect = stream.runner.collect
    stream.runner.collect = lambda wait_s: task.environment.reply() or collect(wait_s)
    return [stream.next_batch(version) for version in range(2)][-1]


def test_an_episode_finds_its_earlier_turn_in_the_cache(ranks):
    (before,) = ranks(1).run(with_two_turns, 1e12)
    (after,) = ranks(1).run(with_two_turns, 4096)
    assert {(summary.turns, summary.sampled) for summary in after.summaries} == {(2, 64)}
    for metrics in (before.metrics, after.metrics):  # the count leaves out no second prefill
        once = metrics["engine/computed_tokens"] - metrics["engine/recomputed_tokens"]
        assert once == pytest.approx(96 * N * (2 + 64), rel=0.01)
    recomputed = [rollout.metrics["engine/recomputed_tokens"] for rollout in (before, after)]
    assert recomputed[1] < 0.4 * recomputed[0]  # not half is saved if no room is kept between turns

    # Here a prefill of the whole cache is quicker than the reply, so keeping room would not pay.
    (cheap,) = ranks(1).run(with_two_turns, 4096, GPU_PREFILL_COST)
    at_once, by_room = (
        metrics["engine/steps"] + GPU_PREFILL_COST * metrics["engine/recomputed_tokens"]
        for metrics in (before.metrics, cheap.metrics)
    )
    assert by_room < 1.05 * at_once


def may_move(world, most_open_episodes):
    """Ask of a group with two turns before its first token, in the engine, and paused after it."""
    engine, stream = stream_on(world, [], [5], 4096)
    runner = stream.runner
    (task,) = runner.tasks
    task.environment = TwoTurns(task.environment.setup, engine, delay=0)
    task.environment.most_open_episodes = most_open_episodes
    runner.begin(0, {task.name: N})
    runner.start(0, capped=False)
    answers = [can_move(runner, 0)]
    if answers[0]:
        take_over(runner, 0, give_away(runner, 0))
        runner.start(0, capped=False)
    requests = runner.turns.take_requests()
    assert len(requests) == N
    answers.append(can_move(runner, 0))
    runner.absorb([Delta(requests[0].id, [FILL], [0.0], None, 0)])
    runner.release()
    return [*answers, can_move(runner, 0)]


def test_a_group_with_an_environment_moves_only_while_that_knows_nothing_of_it(ranks):
    assert ranks(1).run(may_move, None) == [[True, False, False]]
    assert ranks(1).run(may_move, 256) == [[False, False, False]]


def validate(world):
    _, stream = stream_on(world, [], GEOMETRIC, 768, block=16, **WIDE)
    (task,) = stream.runner.tasks
    return stream.worker.sample(task, range(5, 21), version=0)


def test_validation_is_admitted_by_room_too(ranks):
    first, second = ranks(2).run(validate)
    assert sorted(group.id for group in first.groups + second.groups) == list(range(5, 21))
    assert first.metrics["engine/recomputed_tokens"] < 0.2 * first.metrics["engine/computed_tokens"]


@pytest.mark.parametrize(
    "keys", [[], ["rollout.partial.mode=stop", "rollout.partial.oversample=2"]]
)
def test_the_simulator_foresees_the_steps_of_a_tight_cache(ranks, keys):
    keys = ["data.batch_size=16", *keys]
    (real,) = ranks(1).run(roll_out, keys, GEOMETRIC, [1536], 6, block=16, **WIDE)
    groups = [[24, *(scripted_length(GEOMETRIC, g, i, 8) for i in range(8))] for g in range(200)]

    def simulated(tokens):
        cache = CacheSize(tokens, 16)
        simulation = Simulation(real["rules"], 1, groups, Cost(1, 0, 0, 0), cache=cache)
        return sum(step.seconds for step in simulation.steps(6))

    assert simulated(1536) == pytest.approx(total(real, "steps"), rel=0.1)
    assert simulated(1e9) < 0.7 * total(real, "steps")
