"""Metrics count every sample, and make no score up for one that has none."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from megarl.observability.metrics import step_metrics, validation_metrics
from megarl.observability.progress import Progress
from megarl.observability.samples import SampleFile, SampleLog
from megarl.observability.scores import ScoreCheck
from megarl.types import Episode, EpisodeSummary, Group, Rollout, Score, Sequence
from megarl.utils.errors import UserError

FAILED = Score(None, failure="it raised")
CUT = Score(None, is_cut=True)
NOT_APPLICABLE = Score(None, applies=False)
RIGHT = Score(1.0, {"acc": 1.0})


def summaries(scores, n=1, first_group=0, **fields):
    blank = EpisodeSummary(0, 0, 0, 3, 7, 4, 0, 0, True, "stop", None)
    return [
        replace(blank, group=first_group + number // n, index=number % n, score=score, **fields)
        for number, score in enumerate(scores)
    ]


def validated(scores, n=1):
    metrics = validation_metrics(summaries(scores, n), lambda _: "s")
    return {name.split("/", 2)[2]: value for name, value in metrics.items()}


def trained(episodes, tasks=()):
    return step_metrics(Rollout(0, episodes, []), tasks)


@pytest.mark.parametrize(
    ("score", "passed"),
    [
        (Score(0.2, {"math": 0.0}, passed=False), 0),
        (Score(1.5, {"math": 0.0}, passed=False), 0),
        (Score(0.5, {"math": 1.0}, passed=True), 1),
        (Score(1 / 3), 0),
        (Score(1.0), 1),
        (Score(-0.5, {"acc": 1.0}), 1),
        (Score(5.0, {"acc": 0.0}, passed=True), 0),
    ],
)
def test_passed_means_acc_else_the_rewards_verdict_else_a_full_score(score, passed):
    assert validated([score] * 4, n=4)["reward/pass@4"] == passed


@pytest.mark.parametrize("missed", [FAILED, CUT])
def test_validation_counts_a_failure_or_a_cut_as_a_miss(missed):
    metrics = validated([RIGHT] * 3 + [missed] * 2)
    assert metrics["reward/mean@1"] == metrics["reward/pass@1"] == metrics["acc/mean@1"] == 0.6
    assert (metrics["unscored"], metrics["failures"]) == (2, 2 if missed is FAILED else 0)
    assert validated([Score(-2.0), missed])["reward/mean@1"] == -2


def test_a_validation_without_any_score_reports_none():
    metrics = validation_metrics(summaries([FAILED] * 3), lambda _: "s")
    assert metrics == {"val-aux/s/failures": 3, "val-aux/s/unscored": 3}
    assert Progress(1).lines(0, metrics) == [
        "step 0/1 | validation s: no score for 3 of its samples, FAILURES 3"
    ]


def test_a_validation_in_which_all_are_cut_has_no_pass_and_no_mean():
    assert validated([CUT] * 4, n=2) == {"failures": 0, "unscored": 4, "reward/pass@2": 0}


def test_mean_acc_and_pass_have_one_denominator():
    rng = random.Random(0)
    kinds = [RIGHT, Score(0.0, {"acc": 0.0}), FAILED, CUT, NOT_APPLICABLE]
    for n in (1, 3) * 100:
        scores = [RIGHT, *rng.choices(kinds, k=4 * n - 1)]
        metrics = validated(scores, n)
        mean = metrics[f"reward/mean@{n}"]
        assert metrics[f"acc/mean@{n}"] == pytest.approx(mean)
        assert mean <= metrics[f"reward/pass@{n}"] <= n * mean + 1e-9
        assert metrics["unscored"] == sum(score.value is None for score in scores)


def test_training_counts_a_cut_as_a_miss_and_leaves_a_failure_out():
    solved = Score(1.0, {"solved": 1.0, "failures": 7.0})
    episodes = summaries([solved, solved, FAILED, NOT_APPLICABLE])
    episodes += summaries([CUT, CUT], first_group=4, finish="turns")
    metrics = trained(episodes)
    assert metrics["critic/score/mean"] == metrics["reward/solved"] == 0.5
    assert metrics["reward/unscored"] == 4
    assert metrics["reward/extra/failures"] == 3.5
    shares = {
        name: value for name, value in metrics.items() if name.startswith("finish/") and value
    }
    assert shares == pytest.approx({"finish/stop": 4 / 6, "finish/turns": 2 / 6})
    assert trained(summaries([Score(-1.0), FAILED, CUT]))["critic/score/max"] == -1
    assert "critic/score/mean" not in trained(summaries([FAILED, CUT]))


@pytest.mark.parametrize("score", [None, Score(None)])
def test_episodes_that_no_reward_was_asked_about_have_no_reward_metrics(score):
    metrics = trained(summaries([score] * 2))
    assert metrics["response_length/mean"] == 4
    assert not [name for name in metrics if name.startswith(("reward/", "critic/"))]


def test_each_task_has_its_metrics_and_a_dead_grader_no_score():
    episodes = summaries([RIGHT, Score(0.0)] * 2, n=2, task="sums", finish="length")
    episodes += summaries([FAILED] * 2, n=2, first_group=2, task="code", turns=3)
    metrics = trained(episodes, ["sums", "code", "idle"])
    assert {k.removeprefix("task/"): v for k, v in metrics.items() if k.startswith("task/")} == {
        **{"sums/score": 0.5, "sums/groups": 2, "sums/failures": 0, "sums/truncated": 1},
        **{"sums/response_length": 4, "sums/num_turns": 1},
        **{"code/groups": 1, "code/failures": 2, "code/truncated": 0},
        **{"code/response_length": 4, "code/num_turns": 3},
        **{"idle/groups": 0, "idle/failures": 0},
    }


def test_a_reward_that_never_applies_ends_the_run():
    keys = {"sums": "tasks.sums.reward.function", "code": "tasks.code.reward.function"}
    batch = summaries([NOT_APPLICABLE] * 6, task="code") + summaries([RIGHT], 1, 6, task="sums")
    check = ScoreCheck(keys)
    check.add(batch, is_last=False)
    check.add(batch, is_last=False)
    with pytest.raises(UserError, match=r"tasks\.code\.reward\.function .* None or NaN"):
        check.add(batch, is_last=False)
    with pytest.raises(UserError, match="all 6 prompts"):
        ScoreCheck(keys).add(batch, is_last=True)

    check = ScoreCheck(keys)
    check.add(summaries([RIGHT], task="code"), is_last=False)
    for _ in range(5):
        check.add(batch, is_last=True)


def test_a_parquet_file_may_begin_with_samples_that_have_no_score(tmp_path):
    file = SampleFile(tmp_path / "answers.parquet")
    file.append([{"row": 0, "reward": None}])
    file.append([{"row": 1, "reward": 0.5}])
    file.close()
    assert pyarrow.parquet.read_table(file.path)["reward"].to_pylist() == [None, 0.5]


def test_dumps_and_examples_name_the_task_and_why_a_score_is_missing(tmp_path):
    def episode(score, reward):
        sequence = Sequence([97, 98, 99], [0, 1, 1])
        return Episode([sequence], "stop", score, reward, advantage=0.0)

    groups = [
        Group(0, [episode(RIGHT, 1.0), episode(FAILED, 1.0)], row=5, task="lower"),
        Group(1, [episode(NOT_APPLICABLE, None), episode(CUT, 0.0)], row=2, task="upper"),
    ]
    tasks = [
        SimpleNamespace(name=name, renderer=SimpleNamespace(decode=decode))
        for name, decode in [
            ("lower", lambda tokens, **_: bytes(tokens).decode()),
            ("upper", lambda tokens, **_: bytes(tokens).decode().upper()),
        ]
    ]
    examples = []
    folder = SimpleNamespace(
        path=tmp_path,
        writes=True,
        world=SimpleNamespace(gather=lambda own: [own]),
        append=lambda _, records: examples.extend(records),
    )
    SampleLog(folder, tasks, 1, True, 1).add(1, Rollout(0, [], groups))

    lines = (tmp_path / "samples" / "step_1.jsonl").read_text().splitlines()
    fields = ("task", "row", "response", "score", "no_score", "reward")
    assert [tuple(json.loads(line)[name] for name in fields) for line in lines] == [
        ("lower", 5, "bc", 1.0, None, 1.0),
        ("lower", 5, "bc", None, "failure", 1.0),
        ("upper", 2, "BC", None, "does not apply", None),
        ("upper", 2, "BC", None, "cut off", 0.0),
    ]
    assert [example["task"] for example in examples] == ["lower", "lower", "upper", "upper"]
