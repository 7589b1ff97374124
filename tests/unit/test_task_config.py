"""A task overrides the run's keys, with the run's own types, ranges, checks and notes."""

import re
from pathlib import Path

import pytest

from megarl.config import (
    DEFAULT_TASK,
    TaskConfig,
    load_config,
    stored_settings,
    task_configs,
    task_weights,
    to_yaml,
)
from megarl.config.checks import check_training, ineffective_keys, unused_by_policy
from megarl.config.loading import user_functions, validated
from megarl.utils.errors import UserError

MIX = """
model: {path: m}
rollout: {n: 8, max_response_length: 512}
tasks:
  sums:
    weight: 3
    data: {train_files: sums/train.jsonl, val_files: sums/test.jsonl}
  2048:
    weight: 1
    data: {train_files: boards.jsonl}
    rollout: {environment: "game.py:Game", max_turns: 20, max_response_length: 4096}
"""
TWO_TASKS = "model.path=m tasks.a.data.train_files=a.jsonl tasks.b.data.train_files=b.jsonl"


@pytest.fixture
def mix(tmp_path):
    (tmp_path / "mix.yaml").write_text(MIX)
    return tmp_path / "mix.yaml"


def two_tasks(keys=""):
    config = load_config(None, f"{TWO_TASKS} {keys}".split())
    check_training(config, world_size=1)
    return config


def test_a_run_without_tasks_is_one_task():
    config = load_config("quickstart")
    assert task_configs(config) == {DEFAULT_TASK: config}
    assert task_weights(config) is None
    assert "tasks" not in to_yaml(config)


def test_each_task_has_the_runs_keys_with_its_own_over_them(mix):
    config = load_config(mix, ["tasks.sums.rollout.stop=END"])
    check_training(config, world_size=2)
    sums, game = task_configs(config).values()
    assert task_weights(config) == {"sums": 3, "2048": 1}
    assert (sums.rollout.max_response_length, sums.rollout.stop) == (512, ["END"])
    assert (game.rollout.max_response_length, game.rollout.stop) == (4096, [])
    assert (sums.data.val_files, game.data.val_files) == (["sums/test.jsonl"], [])
    assert ineffective_keys(config) == []
    assert list(user_functions(config)) == [("tasks.2048.rollout.environment", "game.py:Game")]
    assert stored_settings(config)["tasks.2048.rollout.max_turns"] == 20


def test_the_written_config_has_the_same_tasks_in_the_same_order(mix, tmp_path):
    further = [
        "tasks.007={weight:2,data:{train_files:x}}",
        r"tasks.007.data.system_prompt=Write ${x}$ as \boxed{}",
        "tasks.sums.rollout.max_response_length=null",
        "tasks.sums.reward.kwargs={}",
    ]
    config = load_config(mix, further)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    again = load_config(tmp_path / "config.yaml")
    assert again == config
    assert list(again.tasks) == ["sums", "2048", "007"]
    assert task_configs(again)["007"].data.system_prompt == r"Write ${x}$ as \boxed{}"
    assert task_configs(again)["sums"].rollout.max_response_length is None


def test_an_argument_removes_a_task(mix):
    assert list(load_config(mix, ["tasks.sums=null"]).tasks) == ["2048"]
    assert load_config(mix, ["tasks=null"]).tasks == {}
    with pytest.raises(UserError, match="none of that name"):
        load_config(mix, ["tasks.sum=null"])


def test_a_script_assigns_tasks_and_their_keys(mix):
    config = load_config(mix)
    config.tasks["sums"].data.train_files = Path("other.jsonl")
    config.tasks["code"] = {"weight": "2", "reward": {"function": "grade.py:run"}}
    config.tasks["plain"] = TaskConfig(weight=1)
    config.rollout.max_response_length = 64
    tasks = task_configs(validated(config))
    assert tasks["sums"].data.train_files == ["other.jsonl"]
    assert tasks["code"].reward.function == "grade.py:run"
    assert tasks["plain"].rollout.max_response_length == 64

    config.tasks["sums"].rollout.max_turns = 0
    config.tasks["sums"].rollout.temperature = 0.5
    config.tasks["sums"].wieght = 1
    config.tasks["a/b"] = {}
    config.tasks["none"] = 3
    with pytest.raises(UserError) as refusal:
        validated(config)
    named = [re.search(r"tasks\.[\w./]+\w", line)[0] for line in str(refusal.value).splitlines()]
    assert named == [
        "tasks.sums.rollout.max_turns",
        "tasks.sums.rollout.temperature",
        "tasks.sums.wieght",
        "tasks.a/b",
        "tasks.none",
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("tasks.a.rollout.max_turns=0", "tasks.a.rollout.max_turns must be at least 1"),
        ("tasks.a.rollout.max_turns=true", "tasks.a.rollout.max_turns must be a whole number"),
        ("tasks.a.reward.function=grade", "tasks.a.reward.function must be math or FILE.py:NAME"),
        ("tasks.a.data.batch_size=2", "tasks.a.data.batch_size: a task cannot override"),
        ("tasks.a.rollout.n=2", "tasks.a.rollout.n: a task cannot override"),
        ("tasks.a.actor.lr=1", "tasks.a.actor.lr: a task cannot override"),
        ("tasks.a.rollout.engine_kwargs.x=1", "engine_kwargs.x: a task cannot override"),
        ("tasks.a.algorithm.name=ppo", "tasks.a.algorithm.name: a task cannot override"),
        ("tasks.a.data.train_file=x", "Did you mean tasks.a.data.train_files?"),
        ("tasks.a.max_turns=2", "Did you mean tasks.a.rollout.max_turns?"),
        ("tasks.a.data=x", "tasks.a.data is a section"),
        ("tasks.a=3", "tasks.a must hold names with values"),
        ("tasks.a.weight=2", "tasks.a.weight is set, but not tasks.b.weight"),
        ("tasks.a.weight=0 tasks.b.weight=1", "tasks.a.weight must be above 0"),
        ("tasks.x@1.weight=1", "only letters, digits"),
        ("tasks.c.data.val_files=v", "tasks.c.data.train_files is not set"),
        ("tasks.b.data.train_weights=[1,2]", "tasks.b.data.train_weights has 2 numbers"),
        ("tasks.b.reward.kwargs.x=1", "tasks.b.reward.kwargs go to a function"),
        ("reward.kwargs.x=1", "reward.kwargs go to a function"),
        ("tasks.b.rollout.agent=a.py:f tasks.b.rollout.tools=calculator", "tasks.b.rollout.agent"),
        ("algorithm.name=distill tasks.a.algorithm.teacher=t", "needs tasks.b.algorithm.teacher"),
    ],
)
def test_a_mistake_names_the_tasks_key(keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        two_tasks(keys)


@pytest.mark.parametrize("name", ["qwen2.5", "a b", "on", "''"])
def test_a_name_that_would_break_a_metric_is_refused(tmp_path, name):
    (tmp_path / "run.yaml").write_text(f"tasks:\n  {name}: {{weight: 1}}")
    with pytest.raises(UserError, match="a task's name"):
        load_config(tmp_path / "run.yaml")


def test_a_tasks_way_to_play_replaces_the_runs():
    config = two_tasks(
        "rollout.environment=g.py:G rollout.max_turns=3 tasks.b.rollout.agent=a.py:f"
    )
    a, b = (task.rollout for task in task_configs(config).values())
    assert (a.environment, a.agent) == ("g.py:G", None)
    assert (b.environment, b.agent, b.max_turns) == (None, "a.py:f", 3)


def test_the_math_reward_is_added_to_a_game_only_where_it_is_named_for_that_game():
    def adds_math(keys):
        return [task.reward.add_math for task in task_configs(two_tasks(keys)).values()]

    game = "tasks.b.rollout.environment=g.py:G"
    assert adds_math(f"{game} reward.function=math") == [False, False]
    assert adds_math(f"{game} tasks.b.reward.function=math") == [False, True]
    assert adds_math(f"{game} rollout.agent=a.py:f reward.function=math") == [True, False]
    assert adds_math(f"{game} tasks.a.rollout.agent=a.py:f reward.function=math") == [True, True]


@pytest.mark.parametrize("key", ["reward.function=r.py:f", "reward.model=m"])
def test_a_game_that_inherits_the_runs_reward_is_named_and_can_decline_it(key, tmp_path):
    keys = f"{key} tasks.b.rollout.environment=g.py:G"
    (note,) = ineffective_keys(two_tasks(keys))
    assert "tasks.b.reward.function=null" in note
    config = two_tasks(f"{keys} tasks.b.reward.function=null")
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    game = task_configs(load_config(tmp_path / "config.yaml"))["b"].reward
    assert (game.function, game.model, game.add_math) == ("math", None, False)
    assert ineffective_keys(config) == []


def test_a_rewards_options_reach_only_the_tasks_that_they_fit():
    config = two_tasks(
        "reward.function=[r.py:f,r.py:g] reward.weights=[1,2] reward.val_function=r.py:h "
        "reward.kwargs.x=1 tasks.a.reward.kwargs.y=2 tasks.b.reward.function=math"
    )
    a, b = (task.reward for task in task_configs(config).values())
    assert (a.weights, a.val_function, a.kwargs) == ([1, 2], "r.py:h", {"x": 1, "y": 2})
    assert (b.weights, b.val_function, b.kwargs) == ([], None, {})
    judged = task_configs(two_tasks("reward.function=r.py:f tasks.b.reward.model=m"))["b"].reward
    assert (judged.function, judged.model) == ("math", "m")


def test_the_runs_validation_rows_stay_with_the_runs_training_rows():
    config = load_config("quickstart", ["tasks.sums={}", "tasks.game.data.train_files=g"])
    sums, game = task_configs(config).values()
    assert (sums.data.val_files, game.data.val_files) == (["builtin:arithmetic-val"], [])


def test_a_reference_in_a_task_reads_the_runs_key_or_another_tasks():
    config = two_tasks(
        "rollout.max_response_length=40 tasks.a.data.max_prompt_length="
        "${rollout.max_response_length} tasks.b.data.val_files=${tasks.a.data.train_files}"
    )
    a, b = task_configs(config).values()
    assert (a.data.max_prompt_length, b.data.val_files) == (40, ["a.jsonl"])


@pytest.mark.parametrize(
    ("keys", "notes"),
    [
        ("rollout.max_turns=3 tasks.b.rollout.tools=calculator", []),
        ("rollout.val_n=3 tasks.b.data.val_files=v", []),
        ("rollout.max_turns=3", ["rollout.max_turns has no effect without"]),
        ("tasks.a.rollout.max_turns=3", ["tasks.a.rollout.max_turns has no effect without"]),
        ("data.train_files=c", ["data.train_files has no effect, since no task inherits it"]),
        ("data.val_files=v", ["data.val_files is read once for each of the tasks a, b"]),
        ("algorithm.name=sft tasks.a.rollout.stop=x", ["sft does not use tasks.a.rollout.stop"]),
    ],
)
def test_a_key_that_no_task_reads_is_named(keys, notes):
    found = ineffective_keys(two_tasks(keys))
    assert len(found) == len(notes) and all(map(str.startswith, found, notes))


def test_a_bare_policy_names_the_tasks_that_it_ignores():
    (note,) = unused_by_policy(two_tasks("tasks.a.rollout.max_response_length=9"))
    assert "tasks.a.rollout.max_response_length" in note
