import json
from html.parser import HTMLParser

import pytest

from megarl.cli import report
from megarl.config import PartialConfig
from megarl.observability.progress import Progress
from megarl.observability.report import advice, charts
from megarl.observability.report.runs import Run
from megarl.utils.errors import UserError, describe

HOSTILE = "</pre><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}\"'"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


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
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {name for _, names in page.tags for name in names}
    styles = " ".join(names.get("style", "") for tag, names in page.tags if tag == "path")
    assert all(f"stroke: {colour}" in styles for colour in charts.COLOURS[:2])
    assert "2.00" in page.text  # the mean of gen


@pytest.mark.parametrize("values", [[0], [5, 5], [-3, -1], [1e-9, 2e-9], list(range(5000))])
@pytest.mark.parametrize("logarithmic", [False, True])
def test_a_curve_stays_on_its_plot(values, logarithmic):
    (axes,) = charts.plot({0: list(enumerate(values))}, logarithmic).axes
    points = axes.lines[0].get_xydata()
    assert 1 <= len(points) <= 400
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
    (tmp_path / "rollouts.jsonl").write_text("".join(f'{{"step": {n}}}\n' for n in range(500)))
    assert [line["step"] for line in Run.read(tmp_path).rollouts] == list(range(476, 500))


def test_a_step_without_fresh_tokens_is_pointed_out_once():
    progress, compared = Progress(9), {"training/rollout_probs_diff_max": 0.1}
    assert not progress.lines(1, compared | {"training/fresh_probs_diff_max": 0.0})
    assert "no fresh token" in progress.lines(2, compared)[0] and not progress.lines(3, compared)
