"""Environment classes and agents on the real engine."""

import collections
import contextlib
import itertools
import json
import signal
import socket
import time
from unittest import mock
from urllib.parse import urlparse

import psutil
import pytest

from megarl.cli import report
from tests.end_to_end.test_generate import generate_in_place
from tests.end_to_end.test_resume import saved_groups, stop_in_a_rollout
from tests.support import agents, clients
from tests.support.models import make_tokenizer
from tests.support.rigged import write_speaker
from tests.support.runs import (
    REWARDS,
    arguments,
    assert_fresh_tokens_agree,
    assert_replays,
    dumps,
    read_lines,
    step_metrics,
    train_in_place,
)

PARTIAL = ["rollout.partial.mode=stop", "rollout.partial.oversample=2"]
CALL = '<tool_call>{"name": "f", "arguments": {"x": 2}}</tool_call>'


@pytest.fixture
def using(tmp_path):
    """The settings for one of the classes or agents, with rows that have no prompt or label."""

    def settings(name, **columns):
        rows = [{"seed": seed, "log": str(tmp_path / "log"), **columns} for seed in range(5)]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        key = "environment" if name[0].isupper() else "agent"
        return [
            f"rollout.{key}={agents.__file__}:{name}",
            f"data.train_files={tmp_path / 'rows.jsonl'}",
            *("reward.function=math", "reward.add_math=false", "data.shuffle=false"),
            *("rollout.episode_workers=1", "rollout.max_response_length=150"),
        ]

    return settings


def logged(folder, kind):
    return [words[1:] for words in read_lines(folder / "log") if words[0] == kind]


def assert_each_instance_closed(folder):
    assert sorted(logged(folder, "reset")) == sorted(logged(folder, "close")) != []


def episodes_of(samples):
    by_episode = itertools.groupby(samples, lambda sample: (sample["group"], sample["sample"]))
    return [list(lines) for _, lines in by_episode]


def turns_of(sample):
    pairs = zip(sample["tokens"], sample["versions"], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1] >= 0)
    return [[token for token, _ in run] for is_sampled, run in runs if is_sampled]


def is_updated_in_mid_turn(sample):
    return any(0 <= earlier < later for earlier, later in itertools.pairwise(sample["versions"]))


def has_an_update_in_mid_turn(run):
    return any(is_updated_in_mid_turn(sample) for step in dumps(run) for sample in step)


def test_a_class_equals_the_oracle(train, model_folder, using, tmp_path):
    options = [*using("Database"), *PARTIAL, "rollout.tensor_parallel=2"]
    options += ["rollout.partial.mode=budget", "trainer.eval_at_start=false", "rollout.n=6"]
    run = train(2, *options, f"data.val_files={tmp_path / 'rows.jsonl'}")
    assert_replays(model_folder("llama"), run, importance_cap=2.0)
    assert_fresh_tokens_agree(run)
    assert has_an_update_in_mid_turn(run)
    assert_each_instance_closed(tmp_path)
    tokenizer = make_tokenizer()
    finished = [s for step in dumps(run) for s in step if s["finish"] == "stop"]
    assert finished and any("reward/acc" in metrics for metrics in step_metrics(run))
    assert "val-aux/rows/unscored" in step_metrics(run)[-1]
    for samples in dumps(run):
        for _, lines in itertools.groupby(samples, lambda sample: sample["group"]):
            group = list(lines)
            lowest = min(sample["reward"] for sample in group)
            cut = [sample for sample in group if sample["finish"] == "length"]
            assert all((sample["score"], sample["reward"]) == (None, lowest) for sample in cut)
    for sample in finished:
        texts = tokenizer.batch_decode(turns_of(sample), skip_special_tokens=True)
        assert len(texts) == 3 and sample["score"] == pytest.approx(sum(map(agents.variety, texts)))
        assert "user: at 2assistant" in sample["response"]
    report.run([run], None)
    assert "<small>model, reward 0." in (run / "report.html").read_text()


@pytest.mark.parametrize("mode", ["stop", pytest.param("budget", marks=pytest.mark.slow)])
def test_an_agent_that_forks_equals_the_oracle_in_each_protocol(train, model_folder, using, mode):
    options = [*using("forks"), *PARTIAL, f"rollout.partial.mode={mode}"]
    options += [f"rollout.agent={clients.__file__}:forks"]
    options += ["rollout.tensor_parallel=2"] if mode == "stop" else ["actor.pipeline_parallel=2"]
    run = train(2, *options, "rollout.max_response_length=56")
    assert_replays(model_folder("llama"), run, importance_cap=2.0)
    assert_fresh_tokens_agree(run)
    assert any(metrics["partial/stale_token_ratio"] for metrics in step_metrics(run))
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        trained = sum(version >= 0 for sample in samples for version in sample["versions"])
        assert trained == metrics["perf/response_tokens"] and metrics["tools/failures"] == 0
        for continued, forked, afresh in episodes_of(samples):
            assert [len(turns_of(s)) for s in (continued, forked, afresh)] == [2, 1, 1]
            start = next(i for i, version in enumerate(continued["versions"]) if version >= 0)
            shared = start + len(turns_of(continued)[0])
            assert forked["tokens"][:shared] == continued["tokens"][:shared]
            assert max(forked["versions"][:shared]) == -1
            assert continued["advantage"] == forked["advantage"] == afresh["advantage"]

    episodes = [lines for samples in dumps(run) for lines in episodes_of(samples)]
    ways = {way_of(lines) for lines in episodes}
    assert ways == set(clients.WAYS)
    assert any(metrics["reward/is_in_pieces"] for metrics in step_metrics(run))
    if mode == "budget":
        updated = [lines for lines in episodes if any(map(is_updated_in_mid_turn, lines))]
        assert {way_of(lines) for lines in updated} == ways


@pytest.mark.slow
def test_deterministic_agents_sample_the_same_in_every_protocol(
    ranks, model_folder, using, tmp_path
):
    samples = []
    for way in range(len(clients.WAYS)):
        options = [*using("forks", way=way, shown=0), f"rollout.agent={clients.__file__}:forks"]
        lines = generate(
            ranks, tmp_path, model_folder("llama"), *options, "rollout.deterministic=true"
        )
        samples.append([(line["tokens"], line["logprobs"]) for line in lines])
    assert len(samples[0]) == 3 and all(each == samples[0] for each in samples)


def way_of(lines):
    return clients.WAYS[int(lines[0]["prompt"].partition("way ")[2][0])]


@pytest.mark.parametrize("name", ["Counter", "Database", "twice"])
def test_open_episodes_outlast_a_stop(train, ranks, model_folder, using, tmp_path, name):
    options = [*using(name), "trainer.steps=2", "rollout.deterministic=true"]
    options += ["reward.unscored=sum"]  # most episodes are cut off, and there must be a gradient
    settings = arguments(model_folder("llama"), tmp_path, *options)
    ranks(1).run(stop_in_a_rollout, settings, 0, signal.SIGUSR1, after_steps=45)
    groups = saved_groups(tmp_path / "run" / "checkpoints" / "step_0")
    unfinished = {
        (g.id, i): e for g in groups.values() for i, e in enumerate(g.episodes) if not e.finish
    }
    if name != "twice":
        assert_each_instance_closed(tmp_path)

    run = train(1, *options)
    assert_replays(model_folder("llama"), run)
    restarted = step_metrics(run)[0]["partial/restarted_episodes"]
    assert unfinished and restarted == (0 if name == "Counter" else len(unfinished))
    trained = {(s["group"], s["sample"]): s for samples in dumps(run) for s in samples}
    assert sorted(trained) == list(itertools.product(range(4), range(4)))
    if name == "Counter":
        assert any(episode.rewards for episode in unfinished.values())
        for id, episode in unfinished.items():
            assert trained[id]["tokens"][: len(episode.sequence.tokens)] == episode.sequence.tokens
            assert trained[id]["turns"] == 3 or trained[id]["finish"] == "length"


def leaves_nothing(world, overrides):
    process = psutil.Process()
    before = set(process.children(recursive=True))
    train_in_place(world, overrides)
    for child in set(process.children(recursive=True)) - before:
        with contextlib.suppress(psutil.NoSuchProcess):  # it has ended since it was listed
            assert "megarl" not in str(child.cmdline())


FAULTS = ["data.batch_size=5", "rollout.n=2", "trainer.steps=1", "rollout.max_tool_failure_rate=1"]


def assert_children_ended(folder):
    assert logged(folder, "child") and not any(
        psutil.pid_exists(*c) for c in logged(folder, "child")
    )


def test_a_class_that_fails_is_counted_and_closed(train, using, tmp_path):
    options = [
        *using("Faulty"),
        *FAULTS,
        "rollout.tool_timeout_s=2",
        f"reward.function={REWARDS}:constant",
    ]
    run = train(1, *options, "rollout.max_response_length=200", function=leaves_nothing)
    failed = [sample for sample in dumps(run)[0] if sample["finish"] == "failure"]
    assert {sample["row"] for sample in failed} == {0, 1, 2, 3}
    assert step_metrics(run)[0]["tools/failures"] == len(failed)
    assert {sample["score"] for sample in failed} == {None}
    assert_each_instance_closed(tmp_path)
    assert_children_ended(tmp_path)


def test_an_agent_that_fails_is_counted_and_leaves_nothing(train, model_folder, using, tmp_path):
    options = [*using("misbehaves"), *FAULTS, "rollout.tool_timeout_s=2"]
    run = train(1, *options, "algorithm.name=ppo", function=leaves_nothing)
    (metrics,), (samples,) = step_metrics(run), dumps(run)
    outcomes = {(s["row"], s["finish"], s["score"], s["turns"]) for s in samples}
    assert outcomes == {
        (0, "failure", None, 0),
        *((r, "failure", None, 1) for r in (1, 2, 3)),
        (4, "length", 1, 1),
    }
    assert (metrics["tools/failures"], metrics["agent/late_calls"]) == (8, 2)
    assert [(status, body["error"]["code"]) for status, body in logged(tmp_path, "late")] == [
        (404, "episode_ended")
    ] * 2
    assert_children_ended(tmp_path)
    urls = [urlparse(url) for (url,) in logged(tmp_path, "url")]
    assert len({url.path for url in urls}) == 10 and {url.hostname for url in urls} == {"127.0.0.1"}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urls[0].port))


def test_a_step_without_any_token_changes_nothing(train, using):
    options = [*using("misbehaves"), *FAULTS, "data.batch_size=1"]
    (metrics,) = step_metrics(train(1, *options, "algorithm.name=reinforce_pp"))
    assert metrics["perf/response_tokens"] == 0 and "actor/grad_norm" not in metrics


def generate(ranks, folder, model, *options):
    options = [f"model.path={model}", *options, "rollout.n=1"]
    rows = (folder / "rows.jsonl").read_text().splitlines()
    (folder / "rows.jsonl").write_text(rows[1] + "\n")
    ranks(1).run(generate_in_place, options, folder / "out.jsonl")
    return read_lines(folder / "out.jsonl")


def test_the_endpoint_speaks_openais_api(ranks, using, tmp_path):
    model = write_speaker(tmp_path / "model", ["<think>Hm.</think>", "Well", " maybe", CALL])
    options = [*using("probes"), "rollout.max_turns=2", "rollout.max_total_length=1000"]
    (sample,) = generate(ranks, tmp_path, model, *options)
    assert logged(tmp_path, "models")[0][0] == [str(model)]
    assert logged(tmp_path, "error") == [
        *[[400, "invalid_value"]] * 3,
        [400, "context_length_exceeded"],
        [413, "request_too_large"],
    ]
    assert logged(tmp_path, "guess") == [[404]]
    ((reply,),) = logged(tmp_path, "stream")
    (choice,) = reply["choices"]
    message, (call,) = choice["message"], choice["message"]["tool_calls"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Well maybe")
    assert (call["function"]["name"], call["function"]["arguments"]) == ("f", '{"x": 2}')
    assert choice["finish_reason"] == "tool_calls" and reply["usage"]["completion_tokens"] == 5
    assert reply["usage"]["prompt_tokens"] == sample["versions"].index(0)
    assert logged(tmp_path, "stop") == [["W", "stop"]]
    # One sequence: the reply that nobody read is not in it.
    assert list(map(len, turns_of(sample))) == [5, 3] and "never read" not in sample["prompt"]
    assert (sample["finish"], sample["reward"]) == ("turns", None)


def test_a_class_has_tools_of_its_own_for_each_row(ranks, using, tmp_path):
    options = [*using("Toolbox", prompt="Use it."), "rollout.max_turns=2"]
    (sample,) = generate(ranks, tmp_path, write_speaker(tmp_path / "model", [CALL]), *options)
    assert '"name": "tool1"' in sample["prompt"] and "Use it." in sample["prompt"]
    assert "tool\nf\n" in sample["response"] and (sample["reward"], sample["finish"]) == (
        4,
        "turns",
    )


def with_slow_updates(world, overrides):
    from megarl.envs.agent import endpoint
    from megarl.policy import Policy

    step = Policy.optim_step
    with (
        mock.patch.object(endpoint, "HEARTBEAT_S", 0.1),
        mock.patch.object(Policy, "optim_step", lambda *a: time.sleep(1.5) or step(*a)),
    ):
        train_in_place(world, overrides)


@pytest.mark.slow
def test_an_update_in_mid_call_does_not_time_the_client_out(train, using):
    options = [*using("impatient"), *PARTIAL, "rollout.partial.mode=budget", "data.batch_size=1"]
    run = train(1, *options, "rollout.max_response_length=90", function=with_slow_updates)
    assert has_an_update_in_mid_turn(run)
    counts = collections.Counter()
    for metrics in step_metrics(run):
        counts.update(
            {name: metrics[name] for name in ("tools/failures", "agent/undelivered_replies")}
        )
    assert counts.total() == 0
