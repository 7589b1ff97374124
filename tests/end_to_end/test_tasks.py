"""Runs of several tasks, each with its own rows, environment, reward and limits."""

import json
import shutil

import pytest

from tests.support.runs import (
    LR,
    REWARDS,
    TEMPERATURE,
    assert_replays,
    assert_same_run,
    dumps,
    message_of,
    read_lines,
    step_metrics,
    train_in_place,
    write_prompts,
)
from tests.support.worlds import ROOT

SHARES = {"sums": 3 / 8, "code": 1 / 8, "running_sum": 4 / 8}
GAME = """
class Game:
    def reset(self, row):
        self.turns = 0
        return [{"role": "user", "content": f"game {row['seed']}"}]

    def step(self, message):
        self.turns += 1
        reply = [{"role": "user", "content": "more"}]
        return {"messages": reply, "reward": len(message["content"]) / 99, "done": self.turns == 2}

    def __getstate__(self):
        return vars(self)


def dead(**_):
    raise ConnectionError("the grader is down")
"""


@pytest.fixture
def recipe(model_folder, tmp_path):
    """The shipped recipe on a small random model, with further rewards that vary on its answers."""
    (tmp_path / "game.py").write_text(GAME)
    capitals = f"{REWARDS}:capitals"
    return [
        "--config=three_tasks",
        f"model.path={model_folder('llama')}",
        f"trainer.output_dir={tmp_path / 'run'}",
        f"rollout.temperature={TEMPERATURE}",
        f"actor.lr={LR}",
        *("actor.lr_schedule=constant", "data.batch_size=4", "rollout.n=3", "trainer.steps=4"),
        *("rollout.partial.oversample=2", "rollout.deterministic=true", "trainer.save_every=2"),
        *("reward.workers=1", "rollout.episode_workers=1", "trainer.dump_samples=true"),
        *(f"tasks.{name}.data.val_files=[]" for name in SHARES),
        f"tasks.sums.reward.function=[math,{capitals}]",
        f"tasks.code.reward.function=[{ROOT}/examples/unit_tests.py:score,{capitals}]",
        f"tasks.running_sum.rollout.environment={tmp_path / 'game.py'}:Game",
        "tasks.running_sum.rollout.max_response_length=90",
        "tasks.running_sum.rollout.max_total_length=200",
    ]


def test_three_tasks_equal_autograd_keep_their_shares_and_resume_bit_equal(
    ranks, recipe, model_folder, tmp_path
):
    run = tmp_path / "run"
    ranks(2).run(train_in_place, recipe)
    assert_replays(model_folder("llama"), run, importance_cap=2.0)
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        for name, share in SHARES.items():
            groups = {sample["group"] for sample in samples if sample["task"] == name}
            assert abs(len(groups) - 4 * share) < 1
            assert metrics.get(f"task/{name}/groups", 0) == len(groups)
    assert any(metrics["partial/stale_token_ratio"] for metrics in step_metrics(run))
    assert any(metrics["task/running_sum/num_turns"] > 1 for metrics in step_metrics(run))
    sums = [s for step in dumps(run) for s in step if s["task"] == "sums"]
    assert max(sum(version >= 0 for version in s["versions"]) for s in sums) == 24

    def as_if_killed_after_step_two(name):
        copy = shutil.copytree(run, tmp_path / name)
        shutil.rmtree(copy / "checkpoints" / "step_4")
        shutil.rmtree(copy / "hf")
        return copy

    same = as_if_killed_after_step_two("same")
    ranks(2).run(train_in_place, [*recipe, f"trainer.output_dir={same}"])
    assert_same_run(run, same)
    other = as_if_killed_after_step_two("other")
    ranks(1).run(train_in_place, [*recipe, f"trainer.output_dir={other}"])
    assert_replays(model_folder("llama"), other, importance_cap=2.0)
    (message,) = ranks(1).run(message_of, [*recipe, "tasks.code.weight=5"])
    assert "tasks.code.weight has changed" in message


def test_a_dead_grader_ends_the_run_although_its_task_is_small(ranks, recipe, tmp_path):
    (message,) = ranks(1).run(
        message_of, [*recipe, f"tasks.code.reward.function={tmp_path / 'game.py'}:dead"]
    )
    assert "tasks.code.reward.function failed" in message and "the grader is down" in message


def two_tasks(model_folder, tmp_path):
    keys = [f"model.path={model_folder('llama')}", f"trainer.output_dir={tmp_path / 'run'}"]
    keys += [
        "data.batch_size=2",
        "rollout.n=2",
        "rollout.max_response_length=8",
        "reward.workers=1",
    ]
    for name, count in (("few", 2), ("many", 6)):
        file = write_prompts(tmp_path / f"{name}.jsonl", count)
        keys += [f"tasks.{name}.data.{key}={file}" for key in ("train_files", "val_files")]
    return [*keys, f"reward.function={REWARDS}:capitals"]


def test_an_epoch_has_each_row_once_and_each_task_its_own_validation(ranks, model_folder, tmp_path):
    keys = [*two_tasks(model_folder, tmp_path), "trainer.dump_samples=true"]
    keys += ["rollout.partial.mode=stop", "rollout.partial.oversample=2"]
    ranks(2).run(train_in_place, [*keys, f"tasks.few.reward.val_function={REWARDS}:constant"])
    rows = [(s["task"], s["row"]) for step in dumps(tmp_path / "run") for s in step if s["sample"]]
    assert sorted(rows) == [("few", 0), ("few", 1), *(("many", row) for row in range(6))]
    last = step_metrics(tmp_path / "run")[-1]
    assert last["val-core/few/reward/mean@1"] == 1 > last["val-core/many/reward/mean@1"]


def generate_and_examine(world, overrides, output):
    from megarl.cli import doctor, generate
    from megarl.config import load_config
    from tests.support.runs import forget_parallel_state

    doctor.run(load_config(None, overrides), world, ranks=1, gpu_gib=None, parity=False)
    forget_parallel_state()
    generate.run(load_config(None, overrides), world, output)


def test_generate_answers_each_row_of_each_task_once(ranks, model_folder, tmp_path):
    files = json.dumps([str(tmp_path / "few.jsonl"), str(tmp_path / "many.jsonl")])
    keys = [*two_tasks(model_folder, tmp_path), "tasks.many.data.val_files=[]"]
    keys += [f"tasks.many.data.train_files={files}", "tasks.many.data.train_weights=[9,1]"]
    ranks(1).run(generate_and_examine, keys, tmp_path / "answers.jsonl")
    found = [(r["task"], r["row"], r["sample"]) for r in read_lines(tmp_path / "answers.jsonl")]
    rows = [("few", 0), ("few", 1), *(("many", row) for row in range(8))]
    assert found == [(*row, sample) for row in rows for sample in (0, 1)]
