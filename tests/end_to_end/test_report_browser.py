"""The report of a run of 10,000 steps in Chromium, which opens only that file."""

import json
import shutil

import pytest

from megarl.cli import report
from megarl.observability.report.page import render
from megarl.observability.report.runs import Run
from megarl.record import episodes
from tests.support import recorded
from tests.support.reported import ANSWER, HOSTILE, add_step, plant_spike

pytestmark = pytest.mark.slow
SPIKE = 6001
STEP = f"#run0-step{SPIKE}"
CAUSE = f"{STEP}-12000-1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "<img src=x onerror=alert(1)>"
    recorded.write_long_run(run, 10_000)
    (run / "record/episodes/steps_6001-6020.parquet").unlink()
    plant_spike(run, SPIKE)
    for step in range(SPIKE + 1, SPIKE + episodes.STEPS_IN_A_BLOCK):
        recorded.write_episodes(run, step, recorded.episode_rows(step))
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    lines[SPIKE - 1] = lines.pop()
    lines[1999] = json.dumps(recorded.metrics_of(2000, **{"actor/entropy": 3.0})) + "\n"
    (run / "metrics.jsonl").write_text("".join(lines))
    report.run([run], None)
    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """A tab that must end with no error, no dialog and no request for anything but a page."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(60_000)
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))  # as the policy's refusals are
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request))
    yield page
    page.close()
    assert trouble == []


def top_of(page, selector):
    return page.locator(selector).bounding_box()["y"]


def shown_samples(page):
    ids = page.locator(f"{STEP} .episode:visible").evaluate_all("all => all.map(e => e.id)")
    return sorted(id.removeprefix(f"{STEP[1:]}-") for id in ids)


def test_marks_lead_to_their_steps(run, page):
    assert (run / "report.html").stat().st_size < 1e6
    page.goto((run / "report.html").as_uri())
    assert not page.locator("#run0-step2000 .episode").first.is_visible()
    for _ in range(2):  # the second time, the address is that step's already
        page.click("[data-metric='actor/entropy'] .pin[href='#run0-step2000']")
        page.wait_for_selector("#run0-step2000 .episode")
        assert 0 < top_of(page, "#run0-step2000") < 200
        page.click("#run0-step2000 > summary")

    pin = page.locator(f"[data-metric='actor/grad_norm'] .pin[href='{STEP}']")
    band = page.locator("[data-metric='actor/grad_norm'] svg g[id*=Collection]").bounding_box()
    box = pin.bounding_box()
    assert box["y"] + box["height"] / 2 == pytest.approx(band["y"], abs=3)  # on the spike's tip
    assert (box["x"] + box["width"] / 2 - band["x"]) / band["width"] == pytest.approx(0.6, abs=0.02)
    pin.focus()
    assert "actor/grad_norm is 30" in page.inner_text("#tooltip")
    page.keyboard.press("Enter")
    page.wait_for_selector(f"{STEP} > summary:focus")
    assert 0 < top_of(page, STEP) < 200
    assert "task math, row 0, sample 1 scored 100" in page.inner_text(f"{STEP} > summary")


def test_episodes_are_filtered(run, page):
    page.goto((run / "report.html").as_uri())
    assert len(shown_samples(page)) == 8
    page.select_option("#task", HOSTILE)
    assert shown_samples(page) == ["12001-2", "12001-3"]
    page.check("#failed")
    assert shown_samples(page) == ["12001-3"] and page.inner_text(f"{STEP} .matching") == "1"
    page.uncheck("#failed")
    page.select_option("#task", "")
    page.select_option("#finish", "length")
    assert shown_samples(page) == ["12000-2"]
    assert f"ValueError: {HOSTILE}" in page.inner_text("#failures0")


def test_tokens_are_coloured_and_stay_text(run, page):
    page.goto((run / "report.html").as_uri())
    tokens = page.locator(f"{CAUSE} .trained > span")
    tokens.first.wait_for()
    texts = tokens.all_text_contents()
    assert len(texts) == len(ANSWER.encode()) and texts[:7] == ["A", " ", "", "", "", "😀", "\n"]
    assert "".join(texts) == ANSWER.replace("\u202e", "\\u202e")
    assert page.inner_text(f"{CAUSE} .prompt") == "Fetch https://me:<secret, not stored>@host."
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1

    def colours():
        return tokens.evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")

    assert set(colours()) == {"rgba(0, 130, 210, 0.6)"}  # the step's largest weight
    page.select_option("#column", "trainer_logprob")
    assert colours()[0] == "rgba(235, 105, 0, 0.6)" and len(set(colours())) > 20
    tokens.first.hover()
    lines = [" ".join(line.split()) for line in page.inner_text("#tooltip").splitlines()]
    assert lines == [
        *('"A"', "weight 75", "entropy 2", "trainer log-prob -2", "engine log-prob -1.99"),
        *("trainer less engine -0.01", "policy version 6000"),
    ]


def test_a_followed_page_keeps_its_place_and_filters(tmp_path, page):
    recorded.write_long_run(tmp_path, 20)
    plant_spike(tmp_path, 21)
    file = tmp_path / "report.html"
    file.write_text(render([Run.read(tmp_path)], reload_s=0.2))
    page.clock.install(time=0)
    page.clock.pause_at(1)
    page.goto(file.as_uri() + "#runs")
    page.select_option("#task", "code")
    page.select_option("#column", "entropy")
    episode = "#run0-step21-41-0"
    page.click(f"{episode} > summary")
    page.evaluate(f"document.querySelector('{episode}').scrollIntoView()")
    top = top_of(page, episode)

    charts_above = {f"val-core/{name}/reward/mean@1": 0.5 for name in "abcd"}
    add_step(tmp_path, 22, recorded.episode_rows(22), **charts_above)
    file.write_text(render([Run.read(tmp_path)]))
    page.clock.run_for(200)  # the reader has just clicked
    assert page.locator("#follow").count() == 1
    page.clock.run_for(200)
    page.wait_for_selector("#run0-step22")
    page.wait_for_selector(f"{episode} .legend:has-text('entropy')")
    assert top_of(page, episode) == pytest.approx(top, abs=1)
    assert page.input_value("#task") == "code" and not page.is_visible("#run0-step21-40-1")
    assert page.locator("#follow").count() == 0
