"""`megarl eval` without an engine: its estimates, and how it reads its command line."""

import itertools
import shutil
import statistics

import pytest
import scipy.stats

from megarl.cli.eval_inputs import read_evaluation
from megarl.cli.evaluate import as_text
from megarl.config import load_config, task_configs, to_yaml
from megarl.observability.estimates import SetResult, difference, pass_at_k
from megarl.observability.ledger import Ledger
from megarl.types import Score
from megarl.utils.errors import UserError
from tests.support.worlds import ROOT
from tests.unit.test_metrics import CUT, FAILED, NOT_APPLICABLE, RIGHT, summaries, validated

FIXTURES = ROOT / "tests" / "fixtures"
MODEL = str(FIXTURES / "format_1" / "base")
WRONG = Score(0.25, {"acc": 0.0})


def result_of(scores, n, ks, first_row=0):
    rows = {group: first_row + group for group in range(len(scores))}
    return SetResult.of(summaries(scores, n), rows, ks)


def read(*words, ks=None, file=None, ranks=1):
    return read_evaluation(list(map(str, words)), file, ks, ranks)


def test_pass_at_k_is_the_share_of_all_subsets_with_a_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([True] * passed + [False] * (6 - passed), k)
        assert pass_at_k(6, passed, k) == pytest.approx(statistics.fmean(map(any, subsets)))
    assert pass_at_k(4000, 1, 2000) == 0.5


def test_failures_and_cuts_count_as_in_validation():
    scores = [RIGHT, FAILED, WRONG, CUT, CUT, FAILED, RIGHT, NOT_APPLICABLE, RIGHT]
    scores += [NOT_APPLICABLE] * 3
    record = result_of(scores, 3, [1, 3]).record()
    metrics = record.pop("metrics")
    assert record == {"prompts": 3, "samples": 12, "failures": 2, "unscored": 8, "truncated": 0}
    expected = validated(scores, 3)
    assert metrics["mean"]["value"] == expected["reward/mean@3"] == pytest.approx(4.25 / 9)
    assert metrics["pass@3"]["value"] == expected["reward/pass@3"]
    assert metrics["pass@1"] == pytest.approx(
        {"value": 4 / 9, "stderr": scipy.stats.sem([1 / 3, 0, 1])}
    )
    nothing = {"value": None, "stderr": None}
    assert result_of([FAILED] * 2, 1, [1]).record()["metrics"]["pass@1"] == nothing
    assert result_of([CUT], 1, [1]).record()["metrics"] == {
        "mean": nothing,
        "pass@1": {"value": 0.0, "stderr": None},
    }


def test_a_difference_pairs_the_rows_that_both_models_have():
    first = result_of([RIGHT, WRONG, WRONG, RIGHT, WRONG], 1, [1])
    second = result_of([RIGHT, RIGHT, WRONG, WRONG, RIGHT], 1, [1], first_row=1)
    found = difference(first, second)
    paired = scipy.stats.ttest_rel([1, 1, 0, 0], [0, 0, 1, 0])
    assert found["prompts"] == 4
    assert found["metrics"]["pass@1"] == pytest.approx(
        {"value": 0.25, "stderr": 0.25 / paired.statistic, "gained": 2, "lost": 1}
    )
    name = {"task": "default", "source": "a\x1b[0m"}
    report = {
        "sampling": {"n": 1, "temperature": 0.0, "top_k": 0, "top_p": 1.0},
        "results": [name | {"model": "run", "step": 3} | first.record()],
        "differences": [name | found],
    }
    text = as_text(report)
    assert "run at step 3" in text and "+0.2500 (0.4787)" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("keys", "ks", "expected"),
    [
        ("", None, (1, 0, 0, [1])),
        ("", [8, 1, 8], (16, 0.7, 5, [1, 8])),
        ("rollout.n=8 rollout.top_k=0", [8], (8, 0.7, 0, [8])),
        ("rollout.val_n=4", None, (4, 0.7, 5, [1, 4])),
        ("rollout.temperature=1.5", [2], (4, 1.5, 0, [2])),
        ("rollout.val_n=4 rollout.val_temperature=0", None, (4, 0, 0, [1])),
        ("rollout.val_n=4", [8], "at least 8 samples"),
        ("rollout.val_temperature=0", [2], "greedy"),
        ("rollout.temperature=0", [2], "greedy"),
        ("rollout.top_k=1", [2], "greedy"),
        ("rollout.n=2 rollout.val_n=2", [2], "Give one of them"),
    ],
)
def test_samples_and_temperature_fit_k(tmp_path, keys, ks, expected):
    file = tmp_path / "keys.yaml"
    file.write_text("rollout: {temperature: 0.7, top_k: 5}\ndata: {val_files: rows.jsonl}")
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read(MODEL, *keys.split(), ks=ks, file=file)
        return
    evaluation = read(MODEL, *keys.split(), ks=ks, file=file)
    rollout = evaluation.config.rollout
    assert (rollout.val_n, rollout.val_temperature, rollout.val_top_k, evaluation.ks) == expected


def test_a_run_or_a_checkpoint_brings_its_keys(tmp_path, monkeypatch, capsys):
    checkpoint = FIXTURES / "format_3" / "step_1"
    evaluation = read(MODEL, checkpoint, "tasks.game.data.val_files=a.jsonl", "actor.lr=1")
    assert [(each.model, each.checkpoint) for each in evaluation.candidates] == [
        (MODEL, None),
        ("", checkpoint),
    ]
    (task,) = task_configs(evaluation.config).values()
    assert task.rollout.environment.endswith("Game") and task.rollout.max_response_length == 150
    assert "eval does not use actor.lr" in capsys.readouterr().err

    run = shutil.copytree(FIXTURES / "release_0_1" / "dapo" / "run", tmp_path / "lr=1e-5")
    monkeypatch.setenv("TEACHER", "a-teacher")
    keys = ["data.val_files=a.jsonl", "rollout.tensor_parallel=4", "data.system_prompt=${x}"]
    keys += ["model.overrides.max_position_embeddings=99"]
    keys += ["algorithm.name=distill", "algorithm.teacher=${oc.env:TEACHER}"]
    (run / "config.yaml").write_text(to_yaml(load_config(None, keys)))
    monkeypatch.delenv("TEACHER")
    (newest,) = read(run).candidates
    config = read(run, "rollout.max_response_length=7").config
    assert (config.rollout.tensor_parallel, config.rollout.max_response_length) == (1, 7)
    assert config.data.system_prompt == "${x}"
    overrides = [each.overrides for each in read(MODEL, run).candidates]
    assert overrides == [{"max_position_embeddings": 99}, {}]

    for step, model in [(newest.step - 1, ""), (newest.step, str(run / "hf"))]:
        ledger = Ledger(run)
        ledger.claim("hf", step=step)
        assert read(run).candidates[0].checkpoint, "an export that was cut short was taken"
        ledger.seal("hf", since=0)
        assert read(run).candidates[0].model == model


def test_mistakes_are_refused(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text("{}")
    rows = "data.val_files=a.jsonl"
    refusals = {
        (MODEL,): "no validation rows",
        (rows,): "one or two",
        (MODEL, MODEL, MODEL): "one or two",
        (MODEL, "--jsn"): "one or two",
        (tmp_path, rows): "is no run, checkpoint, adapter or model",
        (tmp_path / "gone", rows): "there is no folder",
        (tmp_path / "adapter", rows): "names no base model",
        (MODEL, rows, "model.path=other"): "only for the base",
        (MODEL, rows, "model.lora.adapter=a"): "in place of the model",
    }
    for words, message in refusals.items():
        with pytest.raises(UserError, match=message):
            read(*words)
    (adapter,) = read(tmp_path / "adapter", rows, f"model.path={MODEL}").candidates
    assert (adapter.model, adapter.adapter) == (MODEL, str(tmp_path / "adapter"))
