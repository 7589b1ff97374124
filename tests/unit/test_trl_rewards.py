"""Rewards in TRL's form, several at once, and the functions that TRL ships."""

import asyncio
import inspect
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from megarl.config import RewardConfig
from megarl.rewards.reward import open_reward
from megarl.rewards.transcript import Transcript
from megarl.tasks.math import compute_score
from megarl.utils.errors import UserError
from megarl.utils.user_code import pickled
from tests.support.scoring import rows_of, transcript

CHAT = [{"role": "user", "content": "Half of one?"}]
ANSWERS = [
    "<think>so so so so</think>\\boxed{0.5}",
    "\\boxed{\\frac{1}{2}}",
    "<think>no</think>3",
    "x",
]


def reward_of(functions, **keys):
    """Open a reward as a run does, but with its function in this process."""
    reward = open_reward(RewardConfig("given", **keys), pickled("reward.function", functions))
    function = reward._load()
    reward.description = function.description

    def submit_call(arguments, read):
        reply = function(**arguments)
        future = Future()
        future.set_result(read(asyncio.run(reply) if inspect.isawaitable(reply) else reply))
        return future

    reward.submit_call = submit_call
    return reward


def scores(functions, record, answers=ANSWERS, columns=(), **keys):
    """Score one group. `columns` are those that only another row has."""
    reward = reward_of(functions, **keys)
    rows = rows_of(record, record | dict.fromkeys(columns, 1))
    reward.expect_rows(rows)
    transcripts = [each if isinstance(each, Transcript) else transcript(each) for each in answers]
    return [future.result() for future in reward.submit(rows[0], transcripts)]


@pytest.mark.parametrize("solution", ["$\\frac{1}{2}$", "nothing to parse"])
def test_trls_own_functions_give_trls_numbers(solution):
    from trl import rewards

    functions = [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
    ]
    functions += [rewards.get_cosine_scaled_reward(40), rewards.get_repetition_penalty_reward(2)]
    functions += [rewards.get_soft_overlong_punishment(30, 20)]
    weights = [1, 0.5, 2, -1, 3, 0.25]
    found = scores(functions, {"prompt": CHAT, "solution": solution}, weights=weights)
    as_trl_calls = {
        "prompts": [CHAT] * 4,
        "completions": [[{"role": "assistant", "content": text}] for text in ANSWERS],
        "completion_ids": [list(map(ord, text)) for text in ANSWERS],
        "solution": [solution] * 4,
    }
    table = [function(**as_trl_calls) for function in functions]
    assert table[0] == ([1, 1, 0, 0] if "$" in solution else [None] * 4)
    for score, values in zip(found, zip(*table, strict=True), strict=True):
        assert list(score.extras.values()) == [value for value in values if value is not None]
        total = sum(
            w * value for w, value in zip(weights, values, strict=True) if value is not None
        )
        assert score.value == pytest.approx(total)


def test_every_form_in_one_sum():
    async def standard(prompts, completions, level, topic, trainer_state, log_metric):
        assert (prompts, level, topic) == (["Half?"] * 2, [2] * 2, [None] * 2)
        log_metric("step", trainer_state.global_step)
        return [len(completions[0]), None]

    def verls(data_source, solution_str, ground_truth, extra_info, bonus):
        return {"score": bonus, "acc": 1}

    record, answers = {"prompt": "Half?", "answer": "2", "level": 2}, ["#### 2", "3"]
    keys = {"weights": [0.5, 1, 10], "kwargs": {"bonus": 4}, "columns": ["topic"]}
    first, second = scores([standard, verls, "math"], record, answers, **keys)
    assert (first.value, second.value) == (17, 4)
    assert first.extras == {"step": 3, "standard": 6, "verls": 4, "acc": 1, "math": 1}
    assert "standard" not in second.extras
    with pytest.raises(
        UserError, match=r"standard takes topic, but no row .* prompt, answer, level"
    ):
        scores([standard], record)
    with pytest.raises(UserError, match=r"reward\.kwargs\.bonsu: no function"):
        scores([standard], record, kwargs={"bonsu": 1})
    (failed,) = scores([lambda completions: ["1"]], record, ["a"])
    assert "lambda: it returned '1'" in failed.failure


@pytest.mark.parametrize("nothing", [None, float("nan"), np.float32("nan")])
def test_a_sample_that_nothing_applies_to_has_no_score(nothing):
    given, other = scores(lambda completions: [0, nothing], {"prompt": CHAT}, ["a", "b"])
    assert (given.value, given.applies) == (0, True)
    assert (other.value, other.applies, other.failure) == (None, False, None)


@pytest.mark.parametrize("math", ["math", compute_score])
def test_math_in_a_list_keeps_its_needs_its_verdict_and_the_models_own_words(math):
    def bonus(data_source, solution_str, ground_truth, extra_info):
        return 2 / len(solution_str)

    reward = reward_of([bonus, math])
    assert reward.needs_label and reward.why_unfit("n/a") and not reward.takes_groups
    quoted = replace(transcript("?"), text="? #### 2")
    right, wrong, failed = scores([bonus, math], {"prompt": "?", "answer": 2}, ["2", quoted, ""])
    assert (right.value, right.passed) == (3, True)
    assert (wrong.value, wrong.passed) == (0.25, False)
    assert failed.value is None and "ZeroDivisionError" in failed.failure


def test_a_prompt_that_an_agent_wrote_arrives_with_the_whole_conversation():
    turns = [{"role": role, "content": "x"} for role in ("assistant", "tool", "assistant")]

    def reads(prompts, completions, level=0):
        return [prompts == [CHAT] and completions == [turns]]

    agents = Transcript(CHAT, turns, "x x x", "x x", [], 0, is_rows_prompt=False)
    assert scores(reads, {"prompt": "the row's own text"}, [agents])[0].value == 1


def test_the_columns_that_a_function_reads_are_known():
    def reads(completions, level=0, **columns):
        return [len(text) for text in columns["context"]]

    assert reward_of(reads).named_columns == {"level", "context"}
    assert reward_of(lambda completions, **_: []).named_columns == set()
