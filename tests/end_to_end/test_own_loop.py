"""Loops that users write on `megarl.Run`."""

import contextlib
import errno
import io
import json
import re
import shutil
import sys
from unittest import mock

import psutil
import pytest

import megarl
from tests.support.runs import (
    REWARDS,
    arguments,
    assert_same_run,
    finish,
    forget_parallel_state,
    kill_job,
    message_of,
    start,
    step_metrics,
    train_in_place,
    wait_until,
    write_prompts,
)
from tests.support.worlds import ROOT

PARTIAL = [
    "rollout.partial.mode=stop",
    "rollout.partial.oversample=2",
    "rollout.deterministic=true",
]


def loop_over_pairs(world, overrides, dies_in_step=None):
    """It adds up gradients over two batches, keeps a count on each rank, and samples on its own."""
    from examples.own_loop import pair_loss
    from megarl.distributed.runtime import sharing

    forget_parallel_state()
    with sharing(world), megarl.Run(megarl.load_config(None, overrides)) as run:
        for groups in run.batches():
            if run.step + 1 == dies_in_step:
                return None
            pairs = []
            for group in groups:
                assert group.task == "default" and group.data["answer"] == group.row
                ranked = sorted(group.episodes, key=lambda episode: episode.reward)
                pairs.append([ranked[-1].sequences[0], ranked[0].sequences[0]])
            run.state["rows"] = run.state.get("rows", []) + [group.row for group in groups]
            probes = run.policy.generate([{"prompt": "ab"}, [0, 5, 9]], n=1, max_tokens=3)
            run.state["probes"] = [group.episodes[0].sequences[0].tokens for group in probes]
            run.log(run.policy.forward_backward(pairs, pair_loss))
            if run.step % 2:
                run.log(run.policy.optim_step())
    return run.state


def test_a_loop_over_pairs_resumes_bit_equal(ranks, model_folder, tmp_path):
    keys = arguments(model_folder("llama"), tmp_path, *PARTIAL, "rollout.max_response_length=60")
    keys += ["trainer.steps=6", "trainer.save_every=1", "actor.lr_schedule=linear"]
    whole = ranks(2).run(loop_over_pairs, [*keys, f"trainer.output_dir={tmp_path / 'whole'}"])
    ranks(2).run(loop_over_pairs, keys, dies_in_step=4)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step_2"]
    assert ranks(2).run(loop_over_pairs, keys) == whole and whole[0] != whole[1]
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    steps = step_metrics(tmp_path / "run")
    assert all({"loss", "margin", "critic/score/mean"} <= line.keys() for line in steps)
    assert any(line["partial/stale_token_ratio"] for line in steps)
    assert steps[1]["lr"] > steps[3]["lr"] > steps[5]["lr"] and steps[5]["grad_norm"] > 0
    assert all(len(tokens) <= 6 for state in whole for tokens in state["probes"][1:])


@pytest.mark.slow
def test_the_example_is_killed_and_ends_bit_equal(model_folder, tmp_path):
    from tests.support.runs import launch, torchrun

    keys = arguments(model_folder("llama"), tmp_path, *PARTIAL, "rollout.max_response_length=60")
    keys += ["trainer.steps=12", "trainer.save_every=1", "data.val_files=[]"]
    command = [*torchrun(2, script=ROOT / "examples" / "own_loop.py"), *keys]
    code, output = launch([*command, f"trainer.output_dir={tmp_path / 'whole'}"])
    assert code == 0, output
    job = start(command)
    wait_until((tmp_path / "run" / "samples" / "step_4.jsonl").exists, job)
    kill_job(job)
    finish(job)
    code, output = launch(command)
    assert code == 0 and re.search(r"resuming from \S+step_\d\n", output), output
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def misuse(world, overrides):
    from megarl.distributed.runtime import sharing

    forget_parallel_state()
    with sharing(world), megarl.Run(megarl.load_config(None, overrides)) as run:
        with pytest.raises(megarl.UserError, match="must be one number"):
            run.log({"text": "high"})
        for _ in run.batches():
            break
        next(run.batches())
        assert run.step == 1, "a loop that is entered again goes on"
        run.state["counts"] = {1: 2}
        with pytest.raises(megarl.UserError, match=r"run.state\['counts'\]"):
            next(run.batches())


def test_what_a_checkpoint_or_the_log_cannot_keep_is_refused(ranks, model_folder, tmp_path):
    ranks(1).run(misuse, arguments(model_folder("llama"), tmp_path))
    assert len(step_metrics(tmp_path / "run")) == 1


def resources_after_each_run(world, overrides):
    process, counts = psutil.Process(), []
    for _ in range(3):
        train_in_place(world, [*overrides, "trainer.resume=never"])
        counts.append((process.num_threads(), process.num_fds(), len(process.children())))
    return counts


def test_a_run_leaves_no_threads_or_files_open(ranks, model_folder, tmp_path):
    keys = arguments(model_folder("llama"), tmp_path, "trainer.steps=1")
    for counts in ranks(2).run(resources_after_each_run, keys):
        assert all(later <= first for first, later in zip(counts[0], counts[2], strict=True)), (
            counts
        )


def validating(model_folder, tmp_path, *keys):
    file = write_prompts(tmp_path / "val.jsonl", 2)
    keys = (f"data.val_files={file}", "trainer.eval_at_start=false", "trainer.steps=1", *keys)
    return arguments(model_folder("llama"), tmp_path, *keys)


@pytest.mark.parametrize(
    "metric",
    ["val-core/other/reward/mean@1", "val-core/val/reward/mean@4", "val-aux/val/typo/mean@1"],
)
def test_a_best_metric_that_cannot_come_is_refused_at_the_start(
    ranks, model_folder, tmp_path, metric
):
    keys = validating(model_folder, tmp_path, f"trainer.keep_best={metric}")
    (message,) = ranks(1).run(message_of, keys)
    assert f"there is no {metric}" in message and "val-core/val/reward/mean@1" in message
    assert not (tmp_path / "run" / "samples").exists()


def test_the_model_is_saved_before_a_validation_that_fails(ranks, model_folder, tmp_path):
    (tmp_path / "dead.py").write_text("def score(**_):\n    raise OSError('down')\n")
    keys = validating(model_folder, tmp_path, f"reward.val_function={tmp_path / 'dead.py'}:score")
    assert "down" in ranks(1).run(message_of, keys)[0]
    run = tmp_path / "run"
    assert (run / "checkpoints" / "step_1").exists() and (run / "hf" / "config.json").exists()
    ranks(1).run(train_in_place, [*keys, f"reward.val_function={REWARDS}:constant"])
    (line,) = step_metrics(run)
    assert line["val-core/val/reward/mean@1"] == 1 and "actor/grad_norm" in line


@pytest.mark.slow
def test_other_validation_rows_start_the_best_record_again(ranks, model_folder, tmp_path):
    (tmp_path / "label.py").write_text("def score(ground_truth, **_):\n    return -ground_truth\n")
    keys = validating(model_folder, tmp_path, f"reward.val_function={tmp_path / 'label.py'}:score")
    keys += ["trainer.keep_best=val-core/val/reward/mean@1", "model.lora.rank=2"]
    best = tmp_path / "run" / "best"

    def record_after(steps):
        ranks(1).run(train_in_place, [*keys, f"trainer.steps={steps}"])
        record = json.loads((best / "best.json").read_text())
        return record["step"], record["value"]

    assert record_after(1) == record_after(2) == (1, -0.5)
    write_prompts(tmp_path / "val.jsonl", 5)
    assert record_after(2) == (2, -2)
    assert (tmp_path / "run" / "earlier" / "1" / "best" / "model.safetensors").exists()
    assert (best / "adapter" / "adapter_config.json").exists()


def own_validation(world, overrides):
    from megarl.distributed.runtime import sharing

    forget_parallel_state()
    config = megarl.load_config(None, overrides)
    stops = [lambda step, metrics: step == 1]
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        sharing(world),
        megarl.Run(config, callbacks=stops) as run,
    ):
        for groups in run.batches():
            sequences = [s for group in groups for e in group.episodes for s in e.sequences]
            run.policy.forward_backward(sequences, lambda logprobs, _: -logprobs)
            run.log({"val-core/mine": 1})
            if run.step == 1:
                run.policy.optim_step()
    return output.getvalue()


def test_a_loop_is_validated_hears_of_unread_keys_and_ends_without_loss(
    ranks, model_folder, tmp_path
):
    keys = validating(model_folder, tmp_path, "trainer.steps=5", "trainer.eval_every=1")
    (output,) = ranks(1).run(own_validation, [*keys, "actor.epochs=2"])
    assert output.count("note: this loop does not use actor.epochs") == 1
    lines = step_metrics(tmp_path / "run")
    assert len(lines) == 2 and all("val-core/val/reward/mean@1" in line for line in lines)
    shutil.rmtree(tmp_path / "run" / "hf")
    ranks(1).run(train_in_place, [*keys, "trainer.steps=1"])
    assert (tmp_path / "run" / "hf" / "config.json").exists(), "fewer steps than it has end it"


def with_no_room_for_metrics(world, overrides):
    from megarl.observability.run_folder import RunFolder

    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(RunFolder, "append", side_effect=full), mock.patch.object(sys, "stdout"):
        return message_of(world, overrides)


def test_a_full_disk_outside_a_checkpoint_gives_a_message(ranks, model_folder, tmp_path):
    (message,) = ranks(1).run(with_no_room_for_metrics, arguments(model_folder("llama"), tmp_path))
    assert "the disk is full" in message and "trainer.output_dir" in message
