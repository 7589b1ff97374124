"""`trainer.fork_from` and `data.skip_rows`, in whole runs. test_fork_rules.py has each rule."""

import json
import shutil

import pytest
import torch

from megarl.checkpoint.format import read_manifest
from tests.end_to_end.test_resume import FIXTURES, assert_tokens_were_kept, saved_groups
from tests.end_to_end.test_resume import saved_tensors as tensors_of
from tests.support.recorded import contents
from tests.support.runs import (
    REPEATABLE,
    REWARDS,
    arguments,
    dumps,
    message_of,
    read_lines,
    step_metrics,
    train_in_place,
    write_prompts,
)

KEEPING = ["trainer.save_every=1", "trainer.keep_checkpoints=0"]
CLOCKED = ("timing_s/", "perf/throughput", "perf/peak", "perf/mfu")


def rows_of(run, after=0):
    """The row of each trained group, in the order of the data stream."""
    files = (file for file in run.glob("samples/*.jsonl") if int(file.stem[5:]) > after)
    groups = {line["group"]: line["row"] for file in files for line in read_lines(file)}
    return [row for _, row in sorted(groups.items())]


def origin_of(folder):
    return json.loads((folder / "origin.json").read_text())


def fork(original, target, *overrides, step=None):
    source = original / "checkpoints" / f"step_{step}" if step else original
    own = [f"trainer.fork_from={source}", f"trainer.output_dir={target}"]
    return [f"--config={original / 'config.yaml'}", *own, *overrides]


def test_a_fork_without_the_bad_row_has_no_spike(train, ranks, tmp_path):
    options = [*KEEPING, "algorithm.name=dr_grpo", "trainer.steps=4"]
    options += [f"data.train_files={write_prompts(tmp_path / 'eight.jsonl', 8)}"]
    original = train(1, *options, f"reward.function={REWARDS}:too_large_on_one_row")
    norms = {line["step"]: line["actor/grad_norm"] for line in step_metrics(original)}
    spike = max(norms, key=norms.get)
    usual = max(norm for step, norm in norms.items() if step != spike)
    assert spike > 1 and norms[spike] > 10 * usual
    before = contents(original)

    target = tmp_path / "fork"
    command = fork(original, target, "data.skip_rows=[4]", step=spike - 1)
    ranks(1).run(train_in_place, command)
    metrics = step_metrics(target)
    print(f"gradient norms {norms}, in the fork {[m['actor/grad_norm'] for m in metrics]}")
    assert [line["step"] for line in metrics] == list(range(spike, 5))
    assert max(line["actor/grad_norm"] for line in metrics) < 2 * usual
    expected = [row for row in rows_of(original, after=spike - 1) if row != 4]
    assert rows_of(target)[: len(expected)] == expected
    checkpoint = original / "checkpoints" / f"step_{spike - 1}"
    origin = origin_of(target)
    assert (origin["run"], origin["checkpoint"]) == (str(original), str(checkpoint))
    assert (origin["step"], origin["kept"]) == (spike - 1, ["weights", "optimizer"])
    assert origin_of(target / "checkpoints" / "step_4") == origin

    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    config = f"--config={original / 'config.yaml'}"
    refusals = {
        (f"trainer.fork_from={original}",): "would write into",
        (f"trainer.fork_from={checkpoint}", "trainer.resume=never"): "would write into",
        (f"trainer.fork_from={original}", f"trainer.output_dir={original}/a"): "would write into",
        (f"trainer.fork_from={copy}", "trainer.resume=never"): "holds a run that is no fork",
        (f"trainer.fork_from={target}",): "holds a run that is no fork",
    }
    for keys, message in refusals.items():
        assert message in ranks(1).run(message_of, [config, *keys])[0]
    other = tmp_path / "other"
    refusals = {
        "trainer.steps=4": "would train nothing",
        "model.lora.rank=2": "megarl export",
        f"trainer.resume={checkpoint}": "To fork, set trainer.resume=auto",
        f"trainer.fork_from={tmp_path / 'gone'}": "neither a checkpoint nor a run",
    }
    for key, message in refusals.items():
        assert message in ranks(1).run(message_of, fork(original, other, key))[0]
    assert contents(original) == before and not other.exists()

    for change in ("data.skip_rows=[4]", "trainer.seed=1"):
        assert "trainer.fork_from=" in ranks(1).run(message_of, [config, change])[0]


def test_a_fork_with_nothing_changed_equals_the_original(train, ranks, tmp_path):
    """Also if it is stopped and resumed, after the original has been deleted."""
    original = train(1, *REPEATABLE, *KEEPING, "rollout.max_response_length=60", "trainer.steps=3")
    assert saved_groups(original / "checkpoints" / "step_1")
    target = tmp_path / "fork"
    config, *command = fork(original, target, step=1)
    ranks(1).run(train_in_place, [config, *command, "trainer.time_limit_s=0.01"])
    assert [path.name for path in (target / "checkpoints").iterdir()] == ["step_1"]

    moved = original.rename(tmp_path / "moved")
    ranks(1).run(train_in_place, [f"--config={moved / 'config.yaml'}", *command])

    def repeatable(run):
        lines = step_metrics(run)
        return [{k: v for k, v in line.items() if not k.startswith(CLOCKED)} for line in lines]

    assert repeatable(target) == repeatable(moved)[1:]
    assert dumps(target) == dumps(moved)[1:]
    weights = "hf/model.safetensors"
    assert (target / weights).read_bytes() == (moved / weights).read_bytes()
    assert not original.exists() and not (target / "earlier").exists()


@pytest.mark.slow
def test_forks_of_forks_change_the_algorithm_the_tasks_and_the_layout(
    ranks, model_folder, tmp_path
):
    answers = tmp_path / "answers.jsonl"
    lines = [json.dumps({"prompt": f"ab {i}", "completion": "Words"}) for i in range(6)]
    answers.write_text("\n".join(lines))
    keys = arguments(model_folder("llama"), tmp_path, *KEEPING, "model.dtype=bfloat16")
    sft = ["algorithm.name=sft", f"data.train_files={answers}", "trainer.steps=null"]
    ranks(1).run(train_in_place, [*keys, *sft, "data.shuffle=false", "data.skip_rows=[0,3]"])
    first = tmp_path / "run"
    assert rows_of(first) == [1, 2, 4, 5]

    second = tmp_path / "ppo"
    own = [f"trainer.fork_from={first}", f"trainer.output_dir={second}", "algorithm.name=ppo"]
    own += ["actor.tensor_parallel=2", "rollout.partial.mode=budget", "trainer.steps=4"]
    own += ["rollout.deterministic=true", "rollout.partial.oversample=2"]
    ranks(2).run(train_in_place, [*keys, *own])
    assert origin_of(second)["kept"] == ["weights"]
    saved, start = (tensors_of(run / "checkpoints" / "step_2") for run in (first, second))
    for (kind, name), tensor in start.items():
        assert torch.equal(tensor, saved[kind, name]) if kind == "weight" else not tensor.any()
    manifest = read_manifest(second / "checkpoints" / "step_4")
    assert manifest.adam_steps == manifest.critic["adam_steps"] == 2 and manifest.pool.groups

    third = tmp_path / "tasks"
    other = write_prompts(tmp_path / "other.jsonl", 3)
    own = ["tasks.old.weight=1", "tasks.new.weight=1", f"tasks.new.data.train_files={other}"]
    own += ["tasks.new.data.skip_rows=[1]", f"tasks.old.data.val_files={other}", "trainer.steps=7"]
    own += ["actor.tensor_parallel=1", "rollout.partial.mode=none", "algorithm.kl_coef=0.1"]
    before = contents(second)
    ranks(1).run(train_in_place, fork(second, third, *own, "trainer.steps=5"))
    ranks(1).run(train_in_place, fork(second, third, *own))
    assert contents(second) == before
    origin = origin_of(third)
    assert (origin["run"], origin["kept"]) == (str(second), ["weights", "optimizer", "critic"])
    validated, *trained = step_metrics(third)
    assert validated["step"] == 4 and "val-core/old/reward/mean@1" in validated
    assert [line["step"] for line in trained] == [5, 6, 7]
    assert all(line["partial/max_age"] == 0 for line in trained)
    lines = [line for file in third.glob("samples/*") for line in read_lines(file)]
    assert {line["row"] for line in lines if line["task"] == "new"} == {0, 2}
    old = {line["group"]: line["row"] for line in lines if line["task"] == "old"}
    assert sorted(rows_of(second) + list(old.values())) == list(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("format", [1, 2, 3])
def test_a_checkpoint_of_each_format_is_forked(ranks, model_folder, tmp_path, format):
    fixture = FIXTURES / f"format_{format}"
    (checkpoint,) = fixture.glob("step_*")
    if format == 1:
        keys = arguments(fixture / "base", tmp_path, f"data.train_files={fixture / 'train.jsonl'}")
        keys += ["rollout.partial.mode=stop", "rollout.max_response_length=180"]
    else:
        keys = json.loads((fixture / "command.json").read_text())
    keys += [f"trainer.fork_from={checkpoint}", "trainer.steps=4", "trainer.dump_samples=true"]
    before = contents(fixture)

    ranks(1).run(train_in_place, [*keys, f"trainer.output_dir={tmp_path / 'same'}"])
    notes = " ".join(origin_of(tmp_path / "same")["notes"])
    assert "keeps the place" in notes
    if format > 1:
        assert "carried groups, and scores them again" in notes
        start = tmp_path / "same" / "checkpoints" / checkpoint.name
        assert saved_groups(start).keys() == saved_groups(checkpoint).keys()
    if format == 3:
        assert_tokens_were_kept(saved_groups(checkpoint), tmp_path / "same")

    keys += [f"data.train_files={write_prompts(tmp_path / 'new.jsonl', 9)}", "data.shuffle=false"]
    keys += [f"trainer.output_dir={tmp_path / 'new'}", "rollout.partial.mode=none", "rollout.n=2"]
    ranks(1).run(train_in_place, [*keys, "trainer.steps=3"])
    ranks(1).run(train_in_place, keys)
    assert rows_of(tmp_path / "new")[0] == 0 and step_metrics(tmp_path / "new")[-1]["step"] == 4
    assert contents(fixture) == before
