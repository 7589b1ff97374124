"""The record's files, marks and bounds, and `megarl inspect`, without a model."""

import json
import math
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from megarl.config import TrainerConfig
from megarl.record import episodes, files, updates, upkeep
from megarl.record.causes import cause_of
from megarl.record.journal import Journal
from megarl.record.recorder import LONGEST_TEXT, Recorder
from megarl.record.retention import Retention
from megarl.record.tokens import read_traces, token_texts
from megarl.record.unusual import Mark, Marker, find_marks, most_unusual
from megarl.replay.route import find_episode, find_route, replay_config, replayable_steps
from megarl.rewards.forms import adapt
from megarl.rewards.sums import Term, WeightedSum
from megarl.rewards.transcript import Problem, Transcript
from megarl.types import Episode, EpisodeSummary, Group, Rollout, Score, Sequence
from megarl.utils.errors import UserError
from tests.support.recorded import (
    Alone,
    episode_rows,
    inspect,
    metrics_of,
    write_episodes,
    write_long_run,
    write_tokens,
)
from tests.support.worlds import ROOT


def marks_of(changes, steps=40):
    lines = [metrics_of(step, **changes.get(step, {})) for step in range(1, steps + 1)]
    return [(mark.step, mark.signal) for mark in find_marks(lines)]


def test_noise_and_steady_learning_are_not_unusual():
    assert marks_of({}, steps=2000) == []
    learning = {
        step: {"critic/score/mean": 1 / (1 + math.exp(5 - step / 4)), "actor/entropy": 0.97**step}
        for step in range(1, 100)
    }
    assert marks_of(learning, steps=99) == []
    without_gradient = {step: {"actor/grad_norm": 0.0} for step in range(40) if step % 9}
    assert marks_of(without_gradient) == []


@pytest.mark.parametrize("step", [1, 2, 3, 4, 25, 40])
@pytest.mark.parametrize(
    ("metric", "value", "signal"),
    [
        ("actor/grad_norm", 10, "gradient norm"),
        ("grad_norm", None, "gradient norm"),
        ("reward/extra/failures", 3, None),
        ("actor/skipped_updates", 1, "gradient norm"),
        ("critic/score/max", 100, "reward"),
        ("critic/score/min", -100, "reward"),
        ("actor/entropy", 3, "entropy"),
        ("training/fresh_probs_diff_mean", 0.03, "mismatch"),
        ("task/game/failures", 1, "failures"),
        ("val-aux/game/failures", 9, None),
    ],
)
def test_each_signal_marks_its_step_and_no_other(step, metric, value, signal):
    assert marks_of({step: {metric: value}}) == ([(step, signal)] if signal else [])


def test_a_fault_that_returns_is_marked_each_time_and_one_that_lasts_at_its_start():
    returning = {step: {"critic/score/max": 100} for step in range(4, 41, 4)}
    assert marks_of(returning) == [(step, "reward") for step in returning]
    lasting = {step: {"tools/failures": 8, "actor/entropy": 0.01} for step in range(20, 41)}
    expected = [(20, "failures"), *((step, "entropy") for step in range(20, 25))]
    assert sorted(marks_of(lasting)) == sorted(expected)


def test_a_bad_row_in_most_of_the_first_steps_is_marked():
    returning = {step: {"critic/score/max": 100} for step in range(1, 10, 2)}
    assert marks_of(returning, steps=10) == [(step, "reward") for step in returning]


def test_any_scores_of_small_batches_are_judged_without_an_error():
    for seed in range(300):
        noise = random.Random(seed)
        ends = (sorted(noise.choices([0, 0, 1, 1, -1, 100], k=2)) for _ in range(8))
        names = ("critic/score/min", "critic/score/max")
        changes = {step: dict(zip(names, own, strict=True)) for step, own in enumerate(ends, 1)}
        marks = find_marks(metrics_of(step, **own) for step, own in changes.items())
        assert all(mark.value != mark.usual and math.isfinite(mark.degree) for mark in marks)


@pytest.mark.parametrize(
    ("metric", "value", "rows_and_scores", "named"),
    [
        ("critic/score/max", 100, [(7, 100), (7, 100), (8, 1)], 7),  # twice in one batch
        ("critic/score/mean", 33, [(7, 100), (8, 0), (9, 0)], 7),
        ("critic/score/mean", 0.1, [(7, 0.08), (8, 0.09), (9, 0.13)], None),
        ("actor/grad_norm", 50, [(7, 100), (8, 0)], 7),
        ("actor/grad_norm", 50, [(7, 1), (8, 0.9)], None),
    ],
)
def test_a_row_is_named_only_if_it_stands_out(metric, value, rows_and_scores, named):
    rows = [
        {"task": "a", "row": row, "sample": 0, "score": score, "advantage": score, "in_batch": True}
        for row, score in rows_and_scores
    ]
    mark = Mark(1, "reward" if "score" in metric else "gradient norm", metric, value, 0.6, 9)
    cause = cause_of(mark, rows)
    assert (cause and cause.episode["row"]) == named


def test_a_spike_at_the_start_does_not_crowd_out_a_later_one():
    marker = Marker()
    for step in range(1, 30):
        spike = {1: {"actor/grad_norm": 500}, 9: {"actor/grad_norm": 7}, 20: {"actor/grad_norm": 9}}
        marker.add(step, metrics_of(step, **spike.get(step, {})))
    assert (marker.steps_to_hold(1), marker.steps_to_hold(0)) == ([1, 20], [])


def test_a_run_keeps_what_its_checkpoints_and_its_most_unusual_step_need():
    needs = Retention(checkpoints=[10, 40, 50], keep=2, held=[13], readable=[13, 25])
    sizes = dict.fromkeys(range(1, 56), 1)

    def kept(room):
        return sorted(set(sizes) - set(needs.to_remove(sizes, room)))

    assert needs.held_checkpoints == {10}
    assert kept(math.inf) == [11, 12, 13, 25, *range(41, 56)]
    assert kept(9) == [11, 12, 13, 25, *range(51, 56)]
    assert kept(3) == [11, 12, 13]
    for young in (Retention([50], 2, [], []), Retention([10, 40, 50], 0, [], [])):
        assert young.to_remove(sizes, math.inf) == []


def all_rows(run):
    rows = [row for table in episodes.read_episodes(run) for row in episodes.as_rows(table)]
    return sorted((row["step"], row["group"], row["sample"], row["score"]) for row in rows)


def expected_rows(steps):
    rows = [row for step in steps for row in episode_rows(step)]
    return [(row["step"], row["group"], row["sample"], row["score"]) for row in rows]


def test_merging_and_rewinding_lose_and_repeat_nothing(tmp_path):
    run = tmp_path / "run"
    for step in range(1, 46):
        write_episodes(run, step, episode_rows(step), ranks=2)
    parts = {file: file.read_bytes() for file in (run / files.EPISODES).glob("step_3.*")}
    episodes.merge_parts(run, 45)
    assert len(list((run / files.EPISODES).iterdir())) == 2 + 5 * 2
    assert len(pq.read_table(run / files.EPISODES)) == 45 * 8  # as a user would read it
    for file, content in parts.items():  # as if the job had been killed within the merge
        file.write_bytes(content)
    assert all_rows(run) == expected_rows(range(1, 46))

    upkeep.rewind(run, 30, tmp_path / "earlier")
    assert all_rows(run) == expected_rows(range(1, 31))
    assert set(expected_rows(range(31, 46))) <= set(all_rows(tmp_path / "earlier"))
    for step in range(31, 42):
        write_episodes(run, step, episode_rows(step), ranks=2)
    (run / files.EPISODES / "step_35.rank_1.parquet").unlink()
    episodes.merge_parts(run, 41)
    assert [step for step in range(1, 42) if episodes.lacks_parts(run, step)] == [35]
    assert len(all_rows(run)) == len(pq.read_table(run / files.EPISODES)) == 41 * 8 - 4


def test_a_reader_follows_a_merge(tmp_path):
    for step in range(1, 42):
        write_episodes(tmp_path, step, episode_rows(step))
    tables = episodes.read_episodes(tmp_path)
    steps = next(tables)["step"].to_pylist()
    episodes.merge_parts(tmp_path, 41)
    steps += [step for table in tables for step in table["step"].to_pylist()]
    assert steps == [step for step in range(1, 42) for _ in range(8)]


WRITER = """
import sys
from pathlib import Path
from megarl.record import episodes
from tests.support.recorded import episode_rows, write_episodes, write_tokens
run = Path(sys.argv[1])
for step in range(1, 10**6):
    write_episodes(run, step, episode_rows(step), ranks=2)
    write_tokens(run, step, episode_rows(step))
    episodes.merge_parts(run, step)
"""


def test_a_record_opens_wherever_its_writer_is_stopped_or_killed(tmp_path):
    """A stopped process leaves the disk as a killed one does, so one writer gives many moments."""
    writer = subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], cwd=ROOT)
    pauses = random.Random(0)
    try:
        while not files.numbered_steps(tmp_path / files.UPDATES)[1:]:
            assert writer.poll() is None
            time.sleep(0.01)
        for number in [signal.SIGSTOP] * 20 + [signal.SIGKILL]:
            time.sleep(pauses.random() * 0.02)
            writer.send_signal(number)
            os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            rows = all_rows(tmp_path)
            last = rows[-1][0]
            assert rows[: 8 * (last - 1)] == expected_rows(range(1, last))
            assert episodes.lacks_parts(tmp_path, last) == (len(rows) < 8 * last)
            assert len(read_traces(tmp_path, last - 1)) == 8
            assert len(read_traces(tmp_path, last) or ()) in (0, 8)
            os.kill(writer.pid, signal.SIGCONT)
    finally:
        writer.kill()
        writer.wait()


def test_a_damaged_or_newer_file_is_named(tmp_path):
    write_episodes(tmp_path, 1, episode_rows(1, groups=50))
    (file,) = (tmp_path / files.EPISODES).iterdir()
    content = bytearray(file.read_bytes())
    scores = pq.read_metadata(file).row_group(0).column(episodes.SCHEMA.names.index("score"))
    content[scores.data_page_offset + scores.total_compressed_size - 5] ^= 1
    for damaged in (content, content[:-9], b""):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match=r"step_1\.rank_0\.parquet is damaged"):
            inspect(tmp_path, "--step", 1)
    (tmp_path / files.CRASH).write_text('{"format": 2}')
    with pytest.raises(UserError, match="Upgrade megarl"):
        inspect(tmp_path)


def test_sequences_come_back_as_they_were_written(tmp_path):
    image = {"start": 1, "length": 2, "grid": [1, 2], "digest": "d", "source": "data:abc"}
    arrays = np.arange(4), np.arange(4) > 1, None, np.zeros(4)
    written = [
        updates.RecordedSequence(0, 0, 0, *arrays, np.arange(6), [image], "a", 1, 2, 3, 0),
        updates.RecordedSequence(None, 0, 1, *arrays, images=[image, image]),
    ]
    updates.write_sequences(tmp_path, 1, 0, written)
    (file,) = updates.folder_of(tmp_path, 1).iterdir()
    for ours, theirs in zip(updates.read_sequences(file), written, strict=True):
        np.testing.assert_equal(vars(ours), vars(theirs))


def test_tokens_are_shown_as_whole_characters(tmp_path):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a b"], vocab_size=256, show_progress=False)
    (tmp_path / files.RECORD).mkdir()
    tokenizer.save(str(tmp_path / files.TOKENIZER))
    ids = tokenizer.encode("a€b").ids
    assert token_texts(tmp_path, np.array(ids)) == ["a", "", "", "€", "b"]
    assert "".join(token_texts(tmp_path, np.array([ids[1], ids[0], 10**6, ids[4]]))).endswith("ab")


def rollout_of(step, score):
    episode = Episode([Sequence(list(range(3000)), [0] + [1] * 2999)], "stop", score)
    summary = EpisodeSummary.of((step, 0), episode, 0, step)
    return Rollout(step, [summary], [Group(step, [episode], row=7)])


def record(run, steps, score=None, **keys):
    config = TrainerConfig()
    vars(config.record).update(keys)
    world = Alone()
    with Recorder(world, run, config, Journal(0, True, False), {}, {}) as recorder:
        for step in range(1, steps + 1):
            recorder.add_step(step, rollout_of(step, score or Score(1.0)))
        recorder.finish()
    return world.said


def test_the_bound_holds_and_says_what_it_costs(tmp_path):
    said = record(tmp_path, 45, max_gb=2e5 / 2**30)
    kept = files.numbered_steps(tmp_path / files.UPDATES)
    assert kept and kept == list(range(kept[0], 46)) and len(all_rows(tmp_path)) == 45
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 2e5
    assert len(said) == 1 and "trainer.record.max_gb" in said[0]


def test_the_oldest_episodes_go_last(tmp_path):
    record(tmp_path, 45, max_gb=3e4 / 2**30)
    steps = [row[0] for row in all_rows(tmp_path)]
    assert steps[0] > 1 and steps == list(range(steps[0], 46))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 3e4


def test_a_write_that_fails_does_not_end_the_run(tmp_path):
    (tmp_path / files.RECORD).mkdir()
    (tmp_path / files.UPDATES).write_text("in the way")
    (warning,) = record(tmp_path, 5)
    assert "missing from record/" in warning and len(all_rows(tmp_path)) == 5


def test_the_first_error_is_the_one_that_ended_the_run(tmp_path):
    for error in (KeyError("planted"), RuntimeError("Connection closed by peer")):
        recorder = Recorder(Alone(), tmp_path, TrainerConfig(), Journal(0, True, False), {}, {})
        with pytest.raises(type(error)), recorder:
            recorder.begin_step(1, rollout_of(1, Score(None, failure="slow")).outlines)
            error.add_note("All gradients have been dropped.")
            raise error
    (mark,) = inspect(tmp_path, "--json")
    assert (mark["step"], mark["signal"]) == (1, "crash")
    assert mark["cause"].startswith("KeyError: 'planted' | 1 of 1 episodes of task default failed")


def test_any_text_of_a_reward_is_stored_bounded_and_printed_as_text(tmp_path):
    texts = {"why": "\x1b[2J\ud800\nstep 9", "long": "a" * 10**5 + "end"}
    record(tmp_path, 1, Score(None, {"n\ud800": 1.0}, "Trace\nKeyError: \x07", texts=texts))
    (row,) = inspect(tmp_path, "--step", 1, "--json")
    assert (row["row"], row["no_score"], row["texts"]["why"]) == (7, "failure", "\x1b[2J?\nstep 9")
    assert row["texts"]["long"].endswith("end") and len(row["texts"]["long"]) < LONGEST_TEXT + 50
    assert len(inspect(tmp_path, "--failed").splitlines()) == 2
    shown = inspect(tmp_path, "--step", 1, "--text")
    assert "\x1b" not in shown and "\x07" not in shown and "\n  | step 9" in shown


def test_the_texts_of_each_form_of_reward_reach_its_outcome():
    def verl(solution_str, **_):
        return {"score": 1, "pred": "42"}

    def trl(completions, log_extra, **_):
        log_extra("verdict", ["good"])
        return [1.0]

    terms = [Term(f.__name__, adapt("key", f.__name__, f, {}), 1.0) for f in (verl, trl)]
    problem = Problem("source", None, {}, "prompt", {}, 1, None)
    (outcome,) = WeightedSum(terms)(problem, [Transcript([], [], "", "", [], 0)])
    assert outcome.texts == {"verl/pred": "42", "trl/verdict": "good"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_long_run(folder, 40)
    rows = episode_rows(41)
    rows[5] |= {"score": 100.0, "advantage": 75.0}
    rows[0] |= {"score": None, "failure": "Trace\nTimeoutError", "finish": "failure"}
    write_episodes(folder, 41, rows, ranks=2)
    write_tokens(folder, 41, rows)
    (folder / "checkpoints" / "step_40").mkdir(parents=True)
    line = metrics_of(41, **{"critic/score/max": 100, "actor/grad_norm": 30, "tools/failures": 1})
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(line) + '\n{"step": 42, "act')
    return folder


def test_inspect_names_each_marks_cause(run):
    found = [(m["step"], m["signal"], m["task"], m["row"]) for m in inspect(run, "--json")]
    assert found == [
        (41, "reward", "code", 81),
        (41, "gradient norm", "code", 81),
        (41, "failures", "math", 80),
    ]
    text = inspect(run)
    assert "row 81, sample 1 scored 100" in text and f"megarl replay {run} --step 41" in text
    assert most_unusual(find_marks([metrics_of(1)]), 1) == []


def test_inspect_filters_and_sorts(run):
    def column(name, *options):
        return [row[name] for row in inspect(run, "--json", *options)]

    advantages = column("advantage", "--step", 41)
    assert len(advantages) == 8 and advantages == sorted(advantages, reverse=True)
    assert column("advantage", "--step", 41, "--reverse") == advantages[::-1]
    assert column("step", "--row", 3, "--task", "code") == [2] * 4
    assert column("row", "--failed") == column("row", "--finish", "failure") == [80]
    lengths = sorted((row["length"] for s in range(1, 42) for row in episode_rows(s)), reverse=True)
    assert column("length", "--sort", "length", "--limit", 5) == lengths[:5]
    assert column("score", "--step", 41, "--sort", "score", "--reverse")[-2:] == [100, None]
    assert column("sequences", "--group", 81, "--sample", 0, "--text") == [
        [{"prompt": "<5><6>", "response": "<7><8><9>"}]
    ]
    assert "and 144 more" in inspect(run, "--task", "math")
    assert inspect(run, "--row", 999) == "no episode matches\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--step", 42], "only of 1-41"),
        (["--step", 10**30], "only of 1-41"),
        (["--task", "maths"], "are of code, math"),
        (["--row", "-1"], "whole number"),
        (["actor.lr=1"], "cannot understand"),
    ],
)
def test_inspect_refuses(run, options, message):
    with pytest.raises(UserError, match=message):
        inspect(run, *options)


def test_replay_refuses_what_it_cannot_do_before_torch_is_imported(run):
    assert replayable_steps(run) == [41]
    with pytest.raises(UserError, match="These steps can: 41"):
        find_route(run, 7)
    route = find_route(run, 41)
    with pytest.raises(UserError, match="no sample 4 in a group 81"):
        find_episode(route, 81, 4)
    with pytest.raises(UserError, match=r"takes no actor\.lr"):
        replay_config(route, ["actor.lr=1"], 1)
    code = "import sys, megarl.cli.main, megarl.cli.inspect; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_replay_keeps_the_runs_layout_where_that_fits():
    settings = {"actor.tensor_parallel": 2, "actor.pipeline_parallel": 2}
    route = SimpleNamespace(steps=[SimpleNamespace(settings=settings, folders={})])
    layouts = [
        replay_config(route, keys, ranks).actor.layout[:2]
        for keys, ranks in (([], 8), ([], 2), (["actor.pipeline_parallel=4"], 4))
    ]
    assert layouts == [(2, 2), (1, 1), (1, 4)]


def test_single_episodes_are_read_without_the_rest(tmp_path):
    rows = [row | {"advantage": number} for number, row in enumerate(episode_rows(1, groups=50))]
    write_tokens(tmp_path, 1, rows)
    traces = read_traces(tmp_path, 1, {(0, 0), (15, 3), (16, 0), (49, 3), (77, 0)})
    weights = {key: trace.columns()["weight"][0] for key, (trace,) in traces.items()}
    assert weights == {(0, 0): 0, (15, 3): 63, (16, 0): 64, (49, 3): 199}
    assert read_traces(tmp_path, 1, set()) == {}


@pytest.mark.parametrize("name", ["lr:1e-6", "caf\udce9"])
def test_a_runs_folder_may_have_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_episodes(Path(name), 1, episode_rows(1))
    assert [len(table) for table in episodes.read_episodes(Path(name))] == [8]
