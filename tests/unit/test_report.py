import json
import math
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest

from megarl.checkpoint.origin import Origin, write_origin
from megarl.cli import report
from megarl.config import PartialConfig
from megarl.observability.folder_lock import LEASE, locked
from megarl.observability.progress import Progress
from megarl.observability.report import advice, charts, follow, steps, tokens
from megarl.observability.report.examples import example_groups
from megarl.observability.report.runs import Run
from megarl.observability.report.tasks import summarize_tasks
from megarl.record import files, updates
from megarl.record.tokens import TokenTrace
from megarl.utils.errors import UserError, describe
from tests.support import recorded
from tests.support.reported import HOSTILE, plant_spike, write_tokenizer


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def assert_only_our_markup(page):
    tags = [tag for tag, _ in page.tags]
    assert tags.count("script") == 1 and not {"img", "link", "secret,"} & set(tags)
    assert not {"src", "onerror"} & {name for _, names in page.tags for name in names}
    ids = {f"#{names['id']}" for _, names in page.tags if "id" in names}
    assert {names["href"] for _, names in page.tags if "href" in names} <= ids


def page_of(*runs):
    report.run(runs, None)
    return Page((runs[0] / "report.html").read_text())


def write_run(folder, rewards):
    folder.mkdir()
    lines = [{"step": 0, f"val-core/{HOSTILE}/reward/mean@1": 0.5}]
    for step, reward in enumerate(rewards, 1):
        times = {"timing_s/step": 3, "timing_s/gen": step, "training/rollout_probs_diff_max": 0}
        lines.append({"step": step, "critic/score/mean": reward, "actor/grad_norm": None} | times)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(m) + "\n" for m in lines) + '{"ste')
    example = {"step": 1, "prompt": "p", "response": HOSTILE + "\ud800", "score": 1, "finish": ""}
    (folder / "examples.jsonl").write_text(json.dumps(example) + "\n")
    return folder


def test_runs_are_overlaid_and_text_stays_text(tmp_path):
    report.run([write_run(tmp_path / "a", [0, 1, 0.5]), write_run(tmp_path / "b", [1])], None)
    page = Page((tmp_path / "a" / "report.html").read_text())
    assert page.text.count(HOSTILE) == 3  # the data source, and an answer of each run
    assert_only_our_markup(page)
    styles = " ".join(names.get("style", "") for tag, names in page.tags if tag == "path")
    assert all(f"stroke: {colour}" in styles for colour in charts.COLOURS[:2])
    assert "2.00" in page.text  # the mean of gen


@pytest.mark.parametrize("values", [[0], [5, 5], [-3, -1], [1e-9, 2e-9], list(range(5000))])
@pytest.mark.parametrize("logarithmic", [False, True])
def test_a_curve_stays_on_its_plot(values, logarithmic):
    (axes,) = charts.plot({0: list(enumerate(values))}, logarithmic).axes
    points = axes.lines[0].get_xydata()
    assert 1 <= len(points) <= 250
    on_axes = (axes.transData - axes.transAxes).transform(points)
    assert on_axes.min() >= -1e-9 and on_axes.max() <= 1 + 1e-9


def test_tasks_ends_and_missing_scores_are_shown(tmp_path):
    line = {"step": 1, "timing_s/step": 9, "timing_s/teacher": 4.25, "actor/dpo_loss": 0.6}
    line |= {"reward/unscored": 3, "finish/observation": 0.5, "finish/turns": 0}
    line |= {"task/sums/score": 0.5, "task/game/failures": 3}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    example = {"step": 1, "task": "game", "response": "r", "score": None, "no_score": "cut off"}
    (tmp_path / "examples.jsonl").write_text(json.dumps(example) + "\n")
    (tmp_path / "config.yaml").write_text("reward: {kwargs: {api_key: k-0123456789}}")
    report.run([tmp_path], None)
    text = Page((tmp_path / "report.html").read_text()).text
    shown = ["Task sums", "task/game/failures", "finish/observation", "reward/unscored"]
    shown += ["actor/dpo_loss", "teacher", "4.25", "step 1, task game", "none (cut off)"]
    assert [part for part in shown if part not in text] == []
    assert "finish/turns" not in text and "0123456789" not in text

    (printed,) = Progress(1).lines(1, line)
    for part in ("DPO loss 0.600", "sums 0.500", "game FAILURES 3", "no score 3", "too long 50%"):
        assert part in printed


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(UserError, match=r"has no metrics\.jsonl"):
        report.run([tmp_path], None)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n[]\n')
    with pytest.raises(UserError, match="line 2: expected a JSON object"):
        report.run([tmp_path], None)


def test_text_cannot_steer_the_terminal():
    assert describe(UserError("é\x1b[2J\r\x9b\n")) == "megarl: error: é\\x1b[2J\\r\\x9b\n"


@pytest.mark.parametrize(("stale", "warns"), [(0.4, False), (0.8, True)])
def test_advice_that_makes_most_tokens_stale_has_a_warning(tmp_path, monkeypatch, stale, warns):
    forecast = advice.Forecast(PartialConfig("stop"), 2.0, stale)
    monkeypatch.setattr(advice, "suggestions", lambda _: [forecast])
    report.run([write_run(tmp_path / "a", [0])], None)
    text = Page((tmp_path / "a" / "report.html").read_text()).text
    assert "2.00 times" in text and ("most trained tokens would then be stale" in text) == warns


def test_only_the_latest_rollouts_are_held(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    lines = (json.dumps({"step": step, "lengths": [1] * 2000}) + "\n" for step in range(500))
    (tmp_path / "rollouts.jsonl").write_text("".join(lines) + '{"step": 5')
    assert [line["step"] for line in Run.read(tmp_path).rollouts] == list(range(476, 500))


def test_a_step_without_fresh_tokens_is_pointed_out_once():
    progress, compared = Progress(9), {"training/rollout_probs_diff_max": 0.1}
    assert not progress.lines(1, compared | {"training/fresh_probs_diff_max": 0.0})
    assert "no fresh token" in progress.lines(2, compared)[0] and not progress.lines(3, compared)


def test_a_thinned_curve_keeps_its_spikes():
    values = [1.0] * 10_000
    values[4321] = 50.0
    values[17] = -7.0
    (axes,) = charts.plot({0: list(enumerate(values))}).axes
    band = axes.collections[0].get_paths()[0].vertices
    assert band[band[:, 1].argmax()] == pytest.approx((4321, 50), abs=20)
    assert band[:, 1].max() == 50 and band[:, 1].min() == -7


def test_a_recorded_run_and_its_fork(tmp_path):
    run = tmp_path / "<img src=x>'\u202e\udc80"
    recorded.write_long_run(run, 40)
    plant_spike(run, 41)
    files.write_json(run / files.START, {"step": 40, "checkpoint": None})
    files.write_json(run / files.CRASH, {"step": 42, "summary": HOSTILE + "\ud800"})
    fork = tmp_path / "fork"
    fork.mkdir()
    (fork / "metrics.jsonl").write_text('{"step": 41, "note": "not a number"}\n')
    write_origin(fork, Origin(HOSTILE, "checkpoints/step_40", 40, "run", notes=["kept all"]))
    same = {"trainer": {"seed": 1, "output_dir": "a"}, "reward": {"kwargs": {"api_key": "k-01234"}}}
    (run / "config.yaml").write_text(json.dumps(same | {"data": {"skip_rows": [], "a": HOSTILE}}))
    same["trainer"]["output_dir"] = "b"
    (fork / "config.yaml").write_text(json.dumps(same | {"data": {"skip_rows": [80]}}))

    page = page_of(run, fork)
    assert_only_our_markup(page)
    pins = [names["aria-label"] for _, names in page.tags if names.get("class") == "pin"]
    assert "step 41, gradient norm: actor/grad_norm is 30, usually" in " ".join(pins)
    assert "step 42, an error ended the run" in pins
    shown = ["row 80, sample 1 scored 100", "Keys in which the runs differ (2)", "data.skip_rows"]
    shown += [f"forked from {HOSTILE} after step 40", "kept all", f"ValueError: {HOSTILE}"]
    shown += ["megarl replay '", "\\u202e\\udc80' --step 41 --group 80 --sample 1"]
    assert [part for part in shown if part not in page.text] == []
    assert not [part for part in ("\u202e", "k-01234", "hunter22") if part in page.text]


def test_a_damaged_record_leaves_the_curves(tmp_path):
    recorded.write_long_run(tmp_path, 3)
    (tmp_path / files.EPISODES / "steps_1-3.parquet").write_text("no Parquet")
    text = page_of(tmp_path).text
    assert "steps_1-3.parquet is damaged" in text and "actor/grad_norm" in text


def test_of_a_large_step_the_telling_episodes_are_shown(tmp_path):
    recorded.write_long_run(tmp_path, 0)
    write_tokenizer(tmp_path)
    rows = [row | {"length": 3000} for row in recorded.episode_rows(1, groups=50)]
    rows[70] |= {"advantage": -9.0}
    rows[130] |= {"advantage": 5.0}
    rows[150] |= {"advantage": 0.0, "finish": "turns"}
    rows[199] |= {"advantage": None, "score": None, "failure": "it broke"}
    recorded.write_episodes(tmp_path, 1, rows, ranks=2)
    recorded.write_tokens(tmp_path, 1, rows, tokens=[0] * 3002)

    (step,), _ = steps.shown_steps(tmp_path, most_steps=5, most_tokens=2000)
    by_key = {shown.key: shown for shown in step.episodes}
    assert len(by_key) == 40 and step.counts.total() == 200
    assert list(by_key)[:2] == [divmod(70, 4), divmod(130, 4)]
    assert divmod(150, 4) in by_key and divmod(199, 4) in by_key
    trained = [p for e in step.episodes for s in e.sequences for p in s if p.kind == "trained"]
    assert 1500 < sum(len(p.numbers["lengths"].split()) for p in trained) <= 2000
    assert by_key[divmod(70, 4)].sequences[0][1].numbers["weight"] == "-9"


def trace_of(ids, mask, weight):
    mask = np.array(mask, bool)
    sequence = updates.RecordedSequence(0, 0, 0, np.array(ids), mask, -1.0 * mask, 12345 * mask)
    logprobs = np.full(mask.sum(), -1.5)
    return TokenTrace(sequence, updates.TokenOutputs(0, 0, 0, logprobs, logprobs, weight, weight))


def test_a_long_answer_keeps_its_ends_and_its_largest_weight(tmp_path):
    mask = [0] * 2 + [1] * 50 + [0] + [1] * 50
    weight = np.ones(100)
    weight[50] = math.nan
    found = tokens.passages(tmp_path, trace_of(range(103), mask, weight), limit=6)
    assert [(passage.kind, passage.text) for passage in found] == [
        *(("prompt", "<0><1>"), ("trained", "<2><3>"), ("gap", "47 tokens left out")),
        *(("trained", "<51>"), ("observation", "<52>"), ("trained", "<53>")),
        *(("gap", "47 tokens left out"), ("trained", "<101><102>")),
    ]
    assert found[5].numbers["weight"] == "nan" and found[5].numbers["mismatch"] == "-0.5"
    assert found[1].numbers["version"] == "12345"


def test_a_secret_of_many_tokens_is_hidden(tmp_path):
    text = "a" * 300 + " https://me:hunter22@host sk-" + "x" * 30 + " " + "b" * 300
    ids = write_tokenizer(tmp_path).encode(text).ids
    trace = trace_of(ids, [1] * len(ids), np.ones(len(ids)))
    (passage,) = tokens.passages(tmp_path, trace, limit=1000)
    hidden = "<secret, not stored>"
    assert passage.text == text.replace("hunter22", hidden).replace("sk-" + "x" * 30, hidden)
    lengths = list(map(int, passage.numbers["lengths"].split()))
    assert len(lengths) == len(ids) and sum(lengths) == len(passage.text)
    assert set(lengths[:280] + lengths[-280:]) == {1}


def test_failures_are_counted_by_task_and_reason(tmp_path):
    for step in (1, 2, 3):
        rows = recorded.episode_rows(step)
        rows[4] |= {"failure": f"Traceback\nTimeoutError: after {step}.5 s", "finish": "failure"}
        if step == 2:
            rows[5] |= {"failure": "KeyError"}
        recorded.write_episodes(tmp_path, step, rows)
    tasks = summarize_tasks(tmp_path)
    assert (tasks["math"].failed, tasks["code"].failed) == (0, 4)
    assert tasks["code"].finishes == {"stop": 9, "failure": 3}
    reasons = [tuple(vars(reason).values()) for reason in tasks["code"].commonest_reasons]
    assert reasons == [("TimeoutError: after 1.5 s", 1, 3, 3), ("KeyError", 2, 2, 1)]


def test_examples_are_thinned_to_their_room():
    examples = [{"step": step, "prompt": "p", "response": "r" * 9000} for step in range(1, 21)]
    groups = example_groups(Run("", {}, examples, [], ""), room=50_000)
    assert [step for step, _ in groups] == [4, 8, 12, 16, 20]
    assert "[1,000 characters left out]" in groups[20, ""][0]["response"]


@pytest.fixture
def script_the_clock(monkeypatch):
    """Gives `follow` a clock that only its sleeps advance. Each sleep calls a function."""

    def script(on_sleep):
        clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

        def sleep(seconds):
            clock.now += seconds
            on_sleep(clock.now)

        clock.sleep = sleep
        monkeypatch.setattr(follow, "time", clock)
        return clock

    return script


@pytest.mark.parametrize("ending", ["finish", "kill", "interrupt"])
def test_following_writes_after_new_steps_and_ends(tmp_path, script_the_clock, ending):
    page = tmp_path / "report.html"
    versions = []

    def job(now):
        if now <= 40:
            (tmp_path / LEASE).write_text("." * int(now))
        if page.read_text() not in versions:
            versions.append(page.read_text())
        if now in (4, 6):  # the page of the second waits for its turn
            (tmp_path / "metrics.jsonl").write_text(f'{{"step": {4000 + int(now)}}}\n' * int(now))
        if now == 40 and ending == "finish":
            (tmp_path / LEASE).unlink()
        if now == 40 and ending == "interrupt":
            raise KeyboardInterrupt

    (tmp_path / LEASE).touch()  # the job has not logged a step yet
    clock = script_the_clock(job)
    report.run([tmp_path], None, follows=True)
    assert ["4,006" in text for text in versions] == [False, True]
    assert all('id="follow"' in text for text in versions)
    assert 'id="follow"' not in page.read_text() and "4,006" in page.read_text()
    assert clock.now == (116 if ending == "kill" else 40)


def test_a_job_is_seen_while_it_has_its_folder(tmp_path):
    with locked(tmp_path):
        assert follow.has_job(tmp_path)
    assert not follow.has_job(tmp_path)


def test_a_conversation_keeps_its_rewards_and_images(tmp_path):
    image = "data:image/jpeg;base64,/9j/4AAQ+Sk="
    parts = [{"role": "context", "text": "look", "images": [image]}]
    parts += [{"role": "model", "text": "https://me:hunter22@host", "reward": 0.5}]
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    (tmp_path / "examples.jsonl").write_text(
        json.dumps({"step": 1, "conversations": [parts]}) + "\n"
    )
    page = page_of(tmp_path)
    assert [names["src"] for tag, names in page.tags if tag == "img"] == [image]
    assert "model, reward 0.5https://me:<secret, not stored>@host" in page.text
