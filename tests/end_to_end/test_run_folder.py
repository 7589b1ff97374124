"""A run changes only what it wrote, has its folder to itself, and resumes only what is whole."""

import contextlib
import errno
import fcntl
import io
import json
import shutil
import socket
from unittest import mock

import pytest

from megarl.checkpoint.format import read_manifest, read_whole
from megarl.observability import folder_lock
from megarl.utils.errors import UserError
from tests.end_to_end.test_resume import message_of, saved_groups
from tests.support.runs import (
    REPEATABLE,
    REWARDS,
    arguments,
    assert_same_run,
    dumps,
    read_lines,
    step_metrics,
    train_in_place,
)


@pytest.fixture
def refusal(ranks, model_folder, tmp_path):
    return lambda *options: ranks(1).run(
        message_of, arguments(model_folder("llama"), tmp_path, *options)
    )[0]


def output_of(world, overrides):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train_in_place(world, overrides)
    return output.getvalue()


@pytest.fixture
def said(ranks, model_folder, tmp_path):
    return lambda *options, size=1: ranks(size).run(
        output_of, arguments(model_folder("llama"), tmp_path, *options)
    )[0]


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def test_the_users_own_files_are_never_changed(train, refusal, tmp_path):
    run = tmp_path / "run"
    for name in ("hf/model.safetensors", "adapter/x", "examples.jsonl", "metrics.jsonl"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("mine")
        before = contents(run)
        assert f"overwrite {name.split('/')[0]} in" in refusal("model.lora.rank=2")
        assert contents(run) == before
        shutil.rmtree(run)

    (run / "adapter").mkdir(parents=True)
    (run / "adapter" / "x").write_text("mine")
    train(1, "trainer.steps=1")
    (run / "hf" / "README.md").write_text("mine")
    train(1, "trainer.steps=2")
    assert (run / "hf" / "README.md").read_text() == "mine"
    train(1, "trainer.steps=1", "trainer.resume=never")
    assert (run / "adapter" / "x").read_text() == "mine"
    (run / "hf" / "model.safetensors").rename(run / "hf" / "model-00001.safetensors")
    (run / "examples.jsonl").write_text('{"prompt": "mine"}')
    assert "overwrite hf, examples.jsonl in" in refusal("trainer.steps=2")


def test_the_only_final_model_is_not_replaced(train, refusal, tmp_path):
    run = train(1, "trainer.steps=2", "trainer.save_every=1")
    shutil.rmtree(run / "checkpoints" / "step_2")
    before = contents(run)
    assert "finished run with another actor.lr" in refusal("trainer.steps=2", "actor.lr=0.5")
    assert contents(run) == before
    train(1, "trainer.steps=2")
    kept = run / "earlier" / "1" / "hf" / "model.safetensors"
    assert kept.read_bytes() == before[run / "hf" / "model.safetensors"]


@pytest.mark.parametrize("locks", ["shared", "by node", "none"])
def test_a_second_job_is_refused_and_a_killed_one_blocks_nothing(tmp_path, monkeypatch, locks):
    monkeypatch.setattr(folder_lock, "LEASE_S", 0.5)
    no_locks = OSError(errno.ENOSYS, "no locks")
    flock = {"shared": fcntl.flock, "by node": lambda *_: None, "none": no_locks}[locks]
    with mock.patch.object(fcntl, "flock", side_effect=flock):
        with folder_lock.locked(tmp_path):
            lease = (tmp_path / ".lease").read_text()
            with pytest.raises(UserError, match="another job is running"):
                folder_lock.locked(tmp_path).__enter__()
        (tmp_path / ".lease").write_text(lease.replace(socket.gethostname(), "node7"))
        with folder_lock.locked(tmp_path):
            assert (tmp_path / ".lease").read_text() != lease


def refusal_without_patience(world, overrides):
    with mock.patch.object(folder_lock, "LEASE_S", 0.1):
        return message_of(world, overrides)


def test_a_run_takes_the_lock_before_it_touches_anything(ranks, model_folder, tmp_path):
    (draft := tmp_path / "run" / "checkpoints" / ".draft").mkdir(parents=True)
    with folder_lock.locked(tmp_path / "run"):
        messages = ranks(2).run(
            refusal_without_patience, arguments(model_folder("llama"), tmp_path)
        )
    assert all("another job is running" in message for message in messages) and draft.exists()


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def test_a_flipped_bit_falls_back_to_the_previous_checkpoint(train, said, tmp_path):
    options = [*REPEATABLE, "trainer.save_every=1", "rollout.max_response_length=30"]
    whole = shutil.copytree(train(2, *options), tmp_path / "whole")
    newest = tmp_path / "run" / "checkpoints" / "step_3"

    for file in filter(lambda file: file.is_file(), newest.rglob("*")):
        for position in (0, file.stat().st_size // 2):
            flip(file, position)
            with pytest.raises(UserError, match=r"damaged|not a whole"):
                read_whole(newest)
            flip(file, position)
    flip(newest / "tensors" / "__1_0.distcp", 50_000)
    output = said(*options, size=2)
    assert "__1_0.distcp does not match its checksum. Falling back to step_2" in output
    assert_same_run(tmp_path / "run", whole)


def test_carried_episodes_are_scored_again_by_an_edited_reward(train, tmp_path):
    (tmp_path / "reward.py").write_text("from helper import score\n")
    (helper := tmp_path / "helper.py").write_text(
        "score = lambda solution_str, **_: len(solution_str)"
    )
    options = [*REPEATABLE, f"reward.function={tmp_path / 'reward.py'}:score"]
    run = train(1, *options, "rollout.partial.oversample=3", "trainer.steps=1")
    carried = saved_groups(run / "checkpoints" / "step_1").values()
    assert any(episode.score for group in carried for episode in group.episodes)
    helper.write_text(helper.read_text() + " + 1000")
    train(1, *options, "rollout.partial.oversample=3")
    assert all(s["score"] == len(s["response"]) + 1000 for step in dumps(run)[1:] for s in step)


def stopped_after_one_step(world, overrides):
    from megarl.distributed.shutdown import ShutdownRequest

    answers = iter([None])
    with mock.patch.object(ShutdownRequest, "agreed", lambda _: next(answers, "a test")):
        return output_of(world, overrides)


def test_another_batch_size_trains_every_row(train, ranks, model_folder, tmp_path):
    options = ["trainer.steps=null", "data.batch_size=1", "trainer.resume=never"]
    (output,) = ranks(1).run(
        stopped_after_one_step, arguments(model_folder("llama"), tmp_path, *options)
    )
    assert "To go on, run it with trainer.resume=auto." in output
    run = train(1, "trainer.steps=null", "data.batch_size=4")
    assert {sample["row"] for step in dumps(run) for sample in step} == set(range(7))
    assert len(step_metrics(run)) == 3


def test_a_column_that_the_reward_reads_is_part_of_the_data(train, refusal, tmp_path):
    def rows(**changes):
        row = {"question": "q", "answer": 1, "extra_info": {"a": 1, "b": 2}, "unread": 1} | changes
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        return f"data.train_files={tmp_path / 'rows.jsonl'}", "trainer.steps=1"

    train(1, *rows())
    assert "column extra_info) has changed" in refusal(*rows(extra_info={"a": 3, "b": 2}))
    assert "column data_source) has changed" in refusal(*rows(data_source="other"))
    assert "column system) has changed" in refusal(*rows(system="Be brief."))
    train(1, *rows(extra_info={"b": 2, "a": 1}, unread=2))


def test_a_run_that_began_with_unfit_labels_keeps_them(train, said, tmp_path):
    rows = [{"question": "q", "answer": answer} for answer in ("1", "proof", "2")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = [
        f"data.train_files={tmp_path / 'rows.json'}",
        "data.shuffle=false",
        "data.batch_size=1",
    ]
    run = train(1, *options, f"reward.function={REWARDS}:constant", "trainer.steps=1")
    assert "the run began with them" in said(*options, "reward.function=math")
    assert [step[0]["row"] for step in dumps(run)] == [0, 1, 2]
    assert read_manifest(run / "checkpoints" / "step_3").format == 3


def test_the_actors_warm_up_follows_the_critics_and_prints_are_logged(train, tmp_path):
    (tmp_path / "loud.py").write_text("score = lambda solution_str, **_: print('seen') or 1")
    options = ["algorithm.name=ppo", "critic.warmup_steps=2", "actor.warmup_steps=4"]
    run = train(1, *options, f"reward.function={tmp_path / 'loud.py'}:score")
    assert read_lines(run / "metrics.jsonl")[-1]["actor/lr"] == pytest.approx(1e-3 / 4)
    assert (run / "worker_logs" / "reward.function.rank_0.log").read_text() == "seen\n" * 24
