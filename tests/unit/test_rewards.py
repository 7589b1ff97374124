"""Rewards in verl's forms and the reward model, as a run calls them in worker processes."""

import os

import pytest
import torch
import transformers

from megarl.config import RewardConfig
from megarl.rewards.classifier import Classifier
from megarl.rewards.reward import open_reward
from megarl.rewards.transcript import Transcript
from megarl.utils.errors import UserError
from megarl.workers.failures import FailureRate
from tests.support.scoring import rows_of, scores_of, transcript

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
    reward = open_reward(RewardConfig(f"{rewards_file}:score", workers=1, timeout_s=2))
    yield lambda code, label=None: scores_of(reward, [code], label)[0]
    reward.close()


def test_numbers_and_dicts(score):
    assert score("np.float32(0.5)").value == 0.5
    result = score("{'score': 1, 'acc': True, 'pred': '7', 'none': None}")
    assert (result.value, result.extras, result.failure) == (1, {"acc": 1}, None)
    assert score("ground_truth == ['007', 0] and extra_info == {}", ["007", 0]).value == 1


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
    assert result.value is None and reason in result.failure
    assert score("2").value == 2


def test_a_failure_shows_no_password(score):
    failure = score("int('postgres://me:hunter2hunter2@db/x')").failure
    assert "ValueError" in failure and "hunter2" not in failure


def test_a_batch_reward_with_keywords(rewards_file):
    reward = open_reward(RewardConfig(f"{rewards_file}:batch", kwargs={"scale": 10}))
    assert reward.takes_groups
    scaled = scores_of(reward, ["np.array(ground_truths) * scale", ""], label=2)
    assert [score.value for score in scaled] == [20, 20]
    first, second = scores_of(reward, ["[{'score': 1, 'acc': 0}, None]", ""])
    assert first.extras == {"acc": 0} and first.passed is False
    assert "returned None" in second.failure
    assert all("not a list of 2 scores" in s.failure for s in scores_of(reward, ["[1]", ""]))
    reward.close()


def test_an_async_reward(rewards_file):
    reward = open_reward(RewardConfig(f"{rewards_file}:later"))
    assert scores_of(reward, [""])[0].value == 0.5
    reward.close()


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("nowhere", {}, "has no function"),
        ("positional", {}, "must take the keywords"),
        ("score", {"scale": 10}, "kwargs.scale: no function"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_once(rewards_file, name, keywords, message):
    config = RewardConfig(f"{rewards_file}:{name}", kwargs=keywords)
    with pytest.raises(UserError, match=rf"^tasks\.code\.reward\..*{message}"):
        open_reward(config, key_prefix="tasks.code.").check()


def test_validation_has_its_own_function_which_shares_the_keywords(rewards_file):
    config = RewardConfig(val_function=f"{rewards_file}:batch", kwargs={"scale": 3}, strict=True)
    training = open_reward(config)
    validation = open_reward(config, for_validation=True)
    assert (training.needs_label, validation.needs_label) == (True, False)
    assert [score.value for score in scores_of(training, ["4", "#### 4"], label=4)] == [0, 1]
    assert scores_of(validation, ["[scale]"])[0].value == 3
    assert validation.key == "reward.val_function"
    training.close()
    validation.close()


def test_verls_rules_refuse_a_source_that_is_no_math():
    reward = open_reward(RewardConfig(verl_scores=True))
    reward.expect_rows(rows_of({"prompt": "?", "data_source": "math_dapo"}))
    with pytest.raises(UserError, match="lacks verl's scorer for apps"):
        reward.expect_rows(rows_of({"prompt": "?", "data_source": "apps"}))
    reward.close()


def test_a_reward_model_scores_the_whole_conversation_or_nothing(model_folder, tmp_path):
    folder = model_folder("llama")
    config = transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=96)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    model = transformers.AutoModelForSequenceClassification.from_config(config).float().eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompt = [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "It is"}]
    begun = Transcript(prompt, [{"role": "assistant", "content": " 2"}], " 2", "It is 2", [], 0)
    ids = tokenizer("user: Two? assistant: It is 2 ", add_special_tokens=False, return_tensors="pt")
    with torch.no_grad():
        (logits,) = model(**ids).logits

    threads = torch.get_num_threads()
    for gives_logit, expected in ((False, logits.softmax(0)[1]), (True, logits[1])):
        classifier = Classifier("reward.model", str(tmp_path), None, "auto", gives_logit)
        short, long = classifier(None, [begun, transcript("so long " * 100)])
        assert short.score == pytest.approx(expected.item(), abs=1e-5)
        assert long.score is None and "longer than the reward model's 96 tokens" in long.failure
    torch.set_num_threads(threads)


def test_the_failure_rate_follows_the_latest_samples():
    rate = FailureRate("key", "has no score", 0.25, "limit")
    for number in range(1000):  # one in five, for ever
        rate.record(f"cause {number}" if number % 5 == 4 else None, per_step=8)
    with pytest.raises(UserError, match=r"9 of the last 32 calls.*\n3 x later\n") as error:
        for _ in range(4):
            rate.record("later", per_step=8)
    assert "cause 999" in str(error.value) and "cause 4\n" not in f"{error.value}\n"


def test_workers_score_side_by_side(rewards_file, tmp_path):
    reward = open_reward(RewardConfig(f"{rewards_file}:score", workers=2))
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)  # opening one end waits for the other
    codes = [f"open('{pipe}', '{mode}').close() or 1" for mode in "rw"]
    assert [score.value for score in scores_of(reward, codes)] == [1, 1]
    reward.close()
