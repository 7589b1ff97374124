"""Checkpoints: stopping, resuming, changing the layout, and failing saves."""

import errno
import json
import resource
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch

from megarl.checkpoint.episodes import read_groups
from megarl.checkpoint.format import read_manifest
from megarl.cli import export
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError
from tests.support.models import MODELS, load_model, write_model
from tests.support.runs import (
    REPEATABLE,
    REWARDS,
    arguments,
    assert_replays,
    assert_same_run,
    dumps,
    forget_parallel_state,
    launch,
    message_of,
    read_lines,
    step_metrics,
    train_in_place,
    write_prompts,
)
from tests.support.worlds import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def saved_tensors(checkpoint):
    spec = ModelSpec.read(checkpoint / "model")
    kinds = ("weight", "exp_avg", "exp_avg_sq")
    return {(k, name): t for k in kinds for name, t in export.read_tensors(checkpoint, spec, k)}


def saved_groups(checkpoint):
    parts = range(read_manifest(checkpoint).pool.parts)
    return {group.id: group for part in parts for group in read_groups(checkpoint, part)}


def stop_in_a_rollout(world, overrides, rank, number, after_steps):
    """One rank signals itself after that many engine steps."""
    from megarl.distributed import shutdown
    from megarl.rollout.engine import VllmEngine

    step, counter = VllmEngine.step, iter(range(10**6))

    def counting(engine):
        if next(counter) == after_steps and world.rank == rank:
            signal.raise_signal(number)
        return step(engine)

    with (
        mock.patch.object(VllmEngine, "step", counting),
        mock.patch.object(shutdown, "_POLL_S", 0),
    ):
        train_in_place(world, overrides)


def test_a_run_in_pieces_equals_an_unbroken_one(train, ranks, model_folder, tmp_path):
    """With KL and warm-up. An epoch has three steps, and the pieces end around its end."""
    rows = f"data.train_files={write_prompts(tmp_path / 'six.jsonl', count=6)}"
    options = [
        *REPEATABLE,
        rows,
        f"data.val_files={tmp_path / 'six.jsonl'}",
        "trainer.eval_every=1",
        "trainer.record.unusual_steps=0",
    ]
    whole = train(2, *options, "trainer.steps=6", f"trainer.output_dir={tmp_path / 'whole'}")
    carried = []
    for steps in (2, 3, 4):
        run = train(2, *options, f"trainer.steps={steps}")
        carried += saved_groups(run / "checkpoints" / f"step_{steps}").values()
    assert any(sample.sampled and not sample.finish for g in carried for sample in g.episodes)
    settings = arguments(model_folder("llama"), tmp_path, *options, "trainer.steps=6")
    ranks(2).run(stop_in_a_rollout, settings, 1, signal.SIGTERM, after_steps=9)
    assert len(step_metrics(run)) < 6
    assert_same_run(train(2, *options, "trainer.steps=6"), whole)
    assert sorted(path.name for path in (run / "checkpoints").iterdir())[-1] == "step_6"
    assert len(list((run / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_the_tuner_and_the_prompts_history_go_on_from_a_checkpoint(train, tmp_path):
    options = ["rollout.partial.mode=stop", "rollout.partial.oversample=auto", "trainer.steps=7"]
    options += ["rollout.deterministic=true", "rollout.max_response_length=60"]
    options += ["algorithm.name=dapo", f"reward.function={REWARDS}:starts_with_capital"]
    options += ["algorithm.skip_constant_prompts=true", "algorithm.retry_probability=0.1"]
    whole = train(1, *options, f"trainer.output_dir={tmp_path / 'whole'}")
    train(1, *options, "trainer.steps=3")
    assert_same_run(train(1, *options), whole)
    resumed = step_metrics(whole)[3:]
    assert resumed[0]["partial/oversample"] > 1
    assert any(metrics["filter/skipped_prompts"] for metrics in resumed)


def test_another_layout_gets_the_same_state_and_every_group(train, model_folder, tmp_path):
    partial = ["rollout.partial.mode=stop", "rollout.partial.oversample=3", "trainer.steps=2"]
    partial += ["rollout.max_response_length=150", "rollout.deterministic=true"]
    wide = ["actor.tensor_parallel=2", "actor.pipeline_parallel=2", "rollout.tensor_parallel=2"]
    run = train(4, *partial, *wide, model="qwen3")
    first = shutil.copytree(run / "checkpoints" / "step_2", tmp_path / "first")
    expected, groups = saved_tensors(first), saved_groups(first)
    assert all(tensor.any() for tensor in expected.values())
    assert any(s.sampled and not s.finish for g in groups.values() for s in g.episodes)

    for size, layout in [(2, []), (1, []), (4, ["actor.tensor_parallel=2"])]:
        target = tmp_path / f"again-{size}"
        options = [*partial, *layout, f"trainer.resume={first}", f"trainer.output_dir={target}"]
        again = train(size, *options, model="qwen3", function=save_again) / "checkpoints" / "step_2"
        found = saved_tensors(again)
        assert all(torch.equal(found[key], expected[key]) for key in expected)
        assert list(map(tokens_of, sorted(saved_groups(again).items()))) == list(
            map(tokens_of, sorted(groups.items()))
        )

    train(2, *partial, "trainer.steps=4", model="qwen3")
    train(1, *partial, "trainer.steps=6", model="qwen3")
    assert_replays(model_folder("qwen3"), run, importance_cap=2.0)
    trained = [group for samples in dumps(run) for group in {s["group"] for s in samples}]
    pool = read_manifest(run / "checkpoints" / "step_6").pool
    assert sorted(trained + [group.id for group in pool.groups]) == list(
        range(pool.tasks[0].cursor)
    )
    assert_tokens_were_kept(groups, run)


def tokens_of(item):
    return item[0], [(episode.sequences, episode.finish) for episode in item[1].episodes]


def save_again(world, overrides):
    from megarl.config import load_config
    from megarl.distributed.runtime import sharing
    from megarl.run import Run

    forget_parallel_state()
    with sharing(world), Run(load_config(None, overrides)) as run:
        run._is_saved = False
        run._save()


def assert_tokens_were_kept(groups, run):
    trained = {(s["group"], s["sample"]): s for samples in dumps(run) for s in samples}
    for group in groups.values():
        for index, sample in enumerate(episode.sequence for episode in group.episodes):
            for name in ("tokens", "logprobs", "versions"):
                assert trained[group.id, index][name][: len(sample.tokens)] == getattr(sample, name)


def test_a_signal_to_a_peer_saves_in_the_middle_of_a_rollout(train, ranks, model_folder, tmp_path):
    options = ["rollout.tensor_parallel=2", "rollout.max_response_length=60"]
    settings = arguments(model_folder("llama"), tmp_path, *options)
    ranks(2).run(stop_in_a_rollout, settings, 1, signal.SIGUSR1, after_steps=10)
    groups = saved_groups(tmp_path / "run" / "checkpoints" / "step_0")
    assert 10 < max(sample.sampled for group in groups.values() for sample in group.episodes) < 60
    assert not (tmp_path / "run" / "hf").exists()
    run = train(1, "rollout.max_response_length=60")
    assert_tokens_were_kept(groups, run)
    assert_replays(model_folder("llama"), run)


def test_a_stop_file_and_a_time_limit(train, tmp_path):
    run = train(2, "trainer.steps=1")
    (run / "STOP").touch()
    assert len(step_metrics(train(2))) == 1 and not (run / "STOP").exists()
    assert len(step_metrics(train(2, "trainer.time_limit_s=0.1"))) == 1
    assert len(step_metrics(train(2, "trainer.time_limit_s=1e6"))) == 3


def test_what_has_changed_is_named(train, ranks, model_folder, tmp_path):
    before = (train(1, "trainer.steps=1") / "metrics.jsonl").read_text()
    changes = {
        f"model.path={write_model(tmp_path / 'other', **MODELS['llama'], seed=1)}": "the model",
        f"data.train_files={write_prompts(tmp_path / 'other.jsonl', 8)}": "from 7 rows, checksum",
        "trainer.seed=1": "trainer.seed has changed from 0 to 1",
        "trainer.resume=nowhere": "must be auto, never or a checkpoint",
        f"model.path={tmp_path / 'run' / 'hf'} trainer.resume=never": "among this run's results",
    }
    for change, message in changes.items():
        settings = arguments(model_folder("llama"), tmp_path, *change.split())
        assert message in ranks(1).run(message_of, settings)[0]
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == before


def with_a_full_disk(world, overrides):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000 if world.rank else limits[0], limits[1]))
    try:
        with mock.patch.object(sys, "stdout"):  # which may be a long file
            return message_of(world, overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def with_no_room_for_rank_zero(world, overrides):
    with mock.patch.object(torch, "save", side_effect=OSError(errno.ENOSPC, "No space left")):
        return message_of(world, overrides)


def test_a_disk_that_is_full_from_the_first_byte(ranks, model_folder, tmp_path):
    settings = arguments(model_folder("llama"), tmp_path, "trainer.steps=1")
    (message,) = ranks(1).run(with_no_room_for_rank_zero, settings)
    assert "saving a checkpoint failed" in message and "No space left" in message


def test_a_failed_save_leaves_the_earlier_checkpoint(train, ranks, model_folder, tmp_path):
    options = ["trainer.keep_checkpoints=1", "trainer.save_every=1"]
    run = train(2, *options, "trainer.steps=1")
    settings = arguments(model_folder("llama"), tmp_path, *options)
    for message in ranks(2).run(with_a_full_disk, settings):
        assert "File too large" in message and "step_1 is whole" in message
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_1"]
    assert_replays(model_folder("llama"), train(2, *options))


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones(train, model_folder):
    options = ["trainer.save_every=1", "trainer.keep_checkpoints=3"]
    run = train(1, *options)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "torn')
    train(1, *options, f"trainer.resume={run / 'checkpoints' / 'step_1'}", "trainer.steps=2")
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == [1, 2]
    assert sorted(path.name for path in (run / "samples").iterdir())[-1] == "step_2.jsonl"
    assert (run / "earlier" / "1" / "step_3").is_dir()
    assert_replays(model_folder("llama"), run)


def test_repeated_non_finite_gradients_stop_the_run(ranks, model_folder, tmp_path):
    options = ["algorithm.entropy_coef=1e300", "actor.max_skipped_updates=2"]
    for message in ranks(2).run(message_of, arguments(model_folder("llama"), tmp_path, *options)):
        assert "not finite in 2 updates in a row" in message
    assert [m["actor/skipped_updates"] for m in step_metrics(tmp_path / "run")] == [1]


def test_export_equals_the_runs_own_result(train, tmp_path):
    layout = ["actor.tensor_parallel=2", "actor.pipeline_parallel=2", "model.dtype=bfloat16"]
    run = train(4, *layout, "trainer.steps=1", model="qwen2")
    code, output = launch([sys.executable, "-m", "megarl", "export", run, tmp_path / "out"])
    assert code == 0, output
    for file in (run / "hf").iterdir():
        if file.name != "tokenizer_config.json":
            assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes(), file.name
    with pytest.raises(UserError, match="exists already"):
        export.run(run, tmp_path / "out")


def test_a_format_1_checkpoint_opens_and_trains_on(train, tmp_path):
    """The fixture must never be written anew: it stands for what users have on their disks."""
    fixture = FIXTURES / "format_1"
    checkpoint = fixture / "step_2"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    assert manifest["format"] == 1
    export.run(checkpoint, tmp_path / "exported")
    expected = json.loads((fixture / "expected.json").read_text())
    logits = load_model(tmp_path / "exported")(torch.tensor([expected["tokens"]])).logits
    assert logits[0, -1].tolist() == pytest.approx(expected["logits"], abs=1e-5)

    options = [f"model.path={fixture / 'base'}", f"data.train_files={fixture / 'train.jsonl'}"]
    options += ["rollout.partial.mode=stop", "rollout.max_response_length=180", "trainer.steps=4"]
    run = train(2, *options, f"trainer.resume={checkpoint}")
    (run / "samples").joinpath("step_2.jsonl").touch()  # its dump is not part of a checkpoint
    assert step_metrics(run)[0] == {"step": 2} | manifest["metrics"]
    assert saved_groups(checkpoint)
    assert_tokens_were_kept(saved_groups(checkpoint), run)
    assert read_manifest(run / "checkpoints" / "step_4").adam_steps == 4


@pytest.mark.slow
def test_a_run_with_a_tight_cache_repeats_across_a_stop(train, ranks, model_folder, tmp_path):
    """Each of the two caches holds less than two of the longest sequences."""
    options = [*REPEATABLE, "algorithm.kl_coef=0", "actor.warmup_steps=0", "trainer.steps=5"]
    options += ["rollout.partial.mode=budget", "rollout.partial.oversample=3", "data.batch_size=4"]
    options += ["rollout.kv_cache_gb=0.0005"]
    whole = train(2, *options, f"trainer.output_dir={tmp_path / 'whole'}")
    metrics = step_metrics(whole)
    assert metrics[0]["engine/kv_cache_tokens"] < 256
    assert max(line["engine/kv_cache_usage/max"] for line in metrics) > 0.9
    assert any(line["engine/moved_groups"] for line in metrics)
    assert_replays(model_folder("llama"), whole, importance_cap=2.0)

    run = train(2, *options, "trainer.steps=2")
    settings = arguments(model_folder("llama"), tmp_path, *options)
    ranks(2).run(stop_in_a_rollout, settings, 1, signal.SIGTERM, after_steps=9)
    assert len(step_metrics(run)) < 5
    assert_same_run(train(2, *options), whole)
