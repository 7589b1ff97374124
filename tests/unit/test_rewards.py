import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from megarl.config import RewardConfig
from megarl.rewards.scorer import Scorer
from megarl.tasks.math import compute_score
from megarl.utils.errors import UserError
from megarl.workers.failures import FailureRate
from tests.support.worlds import ROOT

GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{3} or rather \boxed{4}, from 5", "4", 1),
        (r"\boxed{3} or rather \boxed{4}", "3", 0),
        (r"\boxed{42}" + " and 7" * 100, "42", 1),
        (r"\boxed{\dfrac12}", 0.5, 1),
        (r"\boxed{2\pi}", "2", 0),
        (r"\boxed{2x}", "2", 0),
        (r"\boxed{3 or 4}", "4", 0),
        (r"\boxed{x = -5}", -5, 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{\text{yes}}", "yes", 1),
        (r"\boxed{}", "", 0),
        (r"5, so \boxed{}", "5", 0),
        (r"5, so \boxed{5", "5", 0),
        ("", "", 0),
        ("#### 1,200\nQuestion 2", "She has 3 + 4.\n#### 1200", 1),
        ("#### 3", "She has 3 + 4.\n#### 1200", 0),
        ("#### 72\n" + "more text 9 " * 50, "72", 1),
        ("The answer is $18.00. It took 3 days.", 18, 1),
        ("The answer is below.\n2 + 2 = 4.", 4, 1),
        ("16 + 38 = 54.", "54", 1),
        ("54 is wrong: 16 + 38 = 55", "54", 0),
        ("10-4", "4", 1),
        ("It is -4", "4", 0),
        ("7", "007", 1),
        ("0", 0, 1),
        ("1/0", "1", 0),
        ("9" * 5000, "9", 0),
        ("so 12", ["11", "12"], 1),
        ("None", None, 0),
        (r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        (r"\boxed{\frac{\sqrt{2}}{3}}", r"\frac{1}{\sqrt{2}}", 0),
        (r"\boxed{x^2 + 2x + 1}", "$(x+1)^2$", 1),
        (r"\boxed{2^3}", 8, 1),
        (r"\boxed{0.3333333}", "1/3", 1),
        (r"\boxed{0.33}", "1/3", 0),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"\boxed{(2, 1)}", "(1,2)", 0),
        (r"The answer is $\sqrt{8}$, after 3 steps.", r"2\sqrt{2}", 1),
        *((rf"\boxed{{{x}}}", 5, 0) for x in ("x>5", "x<=5", "5!", "5-x", "x/5", "(5,x)", "√5")),
        ("The answer is 5!", 5, 1),
        (r"\boxed{2\frac{1}{2}}", 2.5, 1),
        (r"\boxed{10.5}", r"2\frac{1}{2}", 0),
        (r"\boxed{1 1/2}", 1.5, 1),
        ("#### Step 2: total\nThe answer is 5.", 5, 1),
        ("#### Final Answer\nShe has 18 eggs.", 18, 1),
        ("**Answer:**\n42\n\nCheck: 6*7", 42, 1),
        ("So we get $2^3$.", 3, 0),
        ("So we get $2^3$.", 8, 1),
        ("It is 12 for all $x$.", 12, 1),
        ("She pays $5 and gets $6.", 6, 1),
        # Alternatives are no answer.
        *(
            (text, 8, 0)
            for text in ("The answer is 8 or 9", "So 6, 7 or 8.", "5 6 7 8", "#### 7, 8")
        ),
        *(
            (text, 8, 0)
            for text in (r"\boxed{y=7 \text{ or } y=8}", "Answer: $8$ or $9$", "$7$ or $8$")
        ),
        ("Answer: 8. Or maybe 9.", 8, 0),
        ("Answer: 8. She had 3, and then 5 more.", 8, 1),
        ("After day 3, 8 remain.", 8, 1),
        ("Was it 7 or 8? A recount shows 8.", 8, 1),
        (r"\boxed{3, -3}", r"\pm 3", 1),
        (r"\boxed{1,250}", 1250, 1),
        # Boxes side by side are one answer.
        (r"$x = \boxed{4}$ and $x = \boxed{-1}$", "-1, 4", 1),
        (r"$x = \boxed{4}$ and $x = \boxed{-1}$", -1, 0),
        (r"\boxed{1}, \boxed{250}", 1250, 0),
        (r"\boxed{4}", r"So \boxed{-1} or \boxed{4}.", 0),
        ("\\[ \\boxed{4} \\]\n\\boxed{4.0}", 4, 1),
        (r"\boxed{\boxed{4}}", 4, 1),
        ("<answer>4, -1" + ", 4" * 400 + ", 9</answer>", "-1, 4", 0),  # past the length limit
        # Tags.
        ("<answer>8</answer> in 3 steps", "<answer> 8 </answer>", 1),
        (r"\boxed{7} <answer>8 apples</answer>", 8, 1),
        ("<answer>8", 8, 0),
        ("<answer>y + 8</answer>", 8, 0),
        (r"<think>\boxed{8}</think>No idea.", 8, 0),
        (r"\boxed{7}?</think>It is 8.", 8, 1),
        (r"<think>\boxed{8}, but", 8, 0),
        # Small and large numbers.
        (r"\boxed{0.0000002}", "0.0000001", 0),
        (r"\boxed{x = 2^{-70}}", "2^{-71}", 0),
        (r"\boxed{2^{-70}}", r"\frac{1}{4^{35}}", 1),
        (r"\boxed{100001}", 100000, 0),
        (r"\boxed{2 \cdot 10^{-7}}", 2e-07, 1),
        (r"\boxed{\frac{1}{10^5}}", 1e-05, 1),
        ("It is 1.5E4.", 15000, 1),
        ("It is 1.5e-4", 4, 0),
        (r"\boxed{3e - 1}", 0.3, 0),
        # Choices.
        *(
            (text, "B", 1)
            for text in (r"\boxed{\textbf{(B) } 7}", "Answer: B. 7", "(B)", "B) seven")
        ),
        *((text, "B", 0) for text in ("Answer: (B) or (D)", r"\boxed{B + 1}", r"\boxed{(A) B}")),
    ],
)
def test_math(response, label, score):
    assert compute_score(solution_str=response, ground_truth=label) == score


def test_strict_reads_no_prose():
    responses = [r"\boxed{4}", "#### 4", "The answer is 4", "4"]
    assert [compute_score("", text, 4, strict=True) for text in responses] == [1, 1, 0, 0]
    scorer = Scorer(RewardConfig(strict=True))
    assert scorer.submit(solution_str="4", ground_truth=4).result().value == 0
    scorer.close()


def test_math_ends_on_any_text_and_any_thread(tmp_path):
    texts = [
        r"\boxed{9^{9^{9^{9}}}}",
        r"\boxed{" + "(" * 400 + "1" + ")" * 400 + "+1}",
        rf"\boxed{{__import__('os').mkdir('{tmp_path}/made')}}",
        *(piece * 300_000 for piece in (r"\boxed{", r"\(", "$1", "1,000", "the answer is ")),
    ]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(lambda text: compute_score("", text, "7"), texts)) == [0] * len(texts)
    assert not (tmp_path / "made").exists()


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K's labelled solutions")
def test_math_agrees_with_the_gsm8k_authors():
    agreements = []
    for line in (GSM8K / "labelled_solutions.jsonl").read_text().splitlines():
        row = json.loads(line)
        label = row["ground_truth"].rpartition("A:")[2]
        for entry in (value for value in row.values() if isinstance(value, dict)):
            score = compute_score(solution_str=entry["solution"], ground_truth=label)
            agreements.append(score == entry["is_correct"])
    assert len(agreements) == 1600 and sum(agreements) >= 1592


REWARDS = """
import os, re
import numpy as np

def score(data_source, solution_str, ground_truth, extra_info=None):
    return eval(solution_str)

async def later(**arguments):
    return 0.5

def batch(data_sources, solution_strs, ground_truths, extra_infos, scale):
    return eval(solution_strs[0])

def positional(text):
    return 1
"""


@pytest.fixture(scope="module")
def rewards_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("rewards") / "mine.py"
    file.write_text(REWARDS)
    return file


@pytest.fixture(scope="module")
def score(rewards_file):
    scorer = Scorer(RewardConfig(f"{rewards_file}:score", workers=1, timeout_s=2))
    yield lambda code, label=None: scorer.submit(
        data_source="s", solution_str=code, ground_truth=label, extra_info=None
    ).result()
    scorer.close()


def test_numbers_and_dicts(score):
    assert score("np.float32(0.5)").value == 0.5
    result = score("{'score': 1, 'acc': True, 'pred': '7', 'none': None}")
    assert (result.value, result.extras, result.failure) == (1, {"acc": 1}, None)
    assert score("ground_truth == ['007', 0] and extra_info is None", ["007", 0]).value == 1


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("None", "returned None"),
        ("float('nan')", "returned nan"),
        ("'1'", "returned '1'"),
        ("{'reward': 1}", "under 'score'"),
        ("os._exit(3)", "exit code 3"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "no answer within 2 s"),
    ],
)
def test_a_failure_is_reported_and_the_next_call_works(score, code, reason):
    result = score(code)
    assert result.value == 0 and reason in result.failure
    assert score("2").value == 2


def test_a_batch_reward_with_keywords(rewards_file):
    scorer = Scorer(RewardConfig(f"{rewards_file}:batch", kwargs={"scale": 10}))

    def score_two(code):
        common = {"data_source": "s", "solution_str": code, "extra_info": None}
        futures = scorer.submit_group([common | {"ground_truth": label} for label in (1, 2)])
        return [future.result() for future in futures]

    assert [s.value for s in score_two("np.array(ground_truths) * scale")] == [10, 20]
    first, second = score_two("[{'score': 1, 'acc': 0}, None]")
    assert first.extras == {"acc": 0} and "returned None" in second.failure
    assert all("not a list of 2 scores" in s.failure for s in score_two("[1]"))
    scorer.close()
    with pytest.raises(UserError, match="unexpected keyword argument 'scale'"):
        _ = Scorer(RewardConfig(f"{rewards_file}:score", kwargs={"scale": 10})).description


def test_an_async_reward(rewards_file):
    scorer = Scorer(RewardConfig(f"{rewards_file}:later"))
    assert scorer.submit().result().value == 0.5
    scorer.close()


@pytest.mark.parametrize(
    ("name", "message"), [("nowhere", "has no function"), ("positional", "must take the keywords")]
)
def test_a_function_that_cannot_be_called_is_refused_at_once(rewards_file, name, message):
    with pytest.raises(UserError, match=message):
        _ = Scorer(RewardConfig(f"{rewards_file}:{name}")).description


def test_the_failure_rate_follows_the_latest_samples():
    rate = FailureRate("key", "scores 0", 0.25, "limit")
    for number in range(1000):  # one in five, for ever
        rate.record(f"cause {number}" if number % 5 == 4 else None, per_step=8)
    with pytest.raises(UserError, match=r"9 of the last 32 calls.*\n3 x later\n") as error:
        for _ in range(4):
            rate.record("later", per_step=8)
    assert "cause 999" in str(error.value) and "cause 4\n" not in f"{error.value}\n"


def test_workers_score_side_by_side(rewards_file, tmp_path):
    scorer = Scorer(RewardConfig(f"{rewards_file}:score", workers=2))
    os.mkfifo(pipe := tmp_path / "pipe")  # opening one end waits for the other
    codes = [f"open('{pipe}', '{mode}').close() or 1" for mode in "rw"]
    futures = [scorer.submit(data_source="", solution_str=code, ground_truth=0) for code in codes]
    assert [future.result().value for future in futures] == [1, 1]
    scorer.close()
