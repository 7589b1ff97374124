"""Whole runs on images."""

import json
import shutil

import pytest
import torch

from megarl.cli import export, report
from tests.end_to_end.test_partial import in_lockstep
from tests.end_to_end.test_resume import saved_groups
from tests.support import seeing
from tests.support.runs import (
    REPEATABLE,
    TEMPERATURE,
    arguments,
    assert_fresh_tokens_agree,
    assert_same_run,
    dumps,
    finish,
    kill_job,
    launch,
    start,
    step_metrics,
    torchrun,
    wait_until,
)
from tests.support.seeing import frame, picture
from tests.support.vision import IMAGE_TOKEN, Plain

MODEL = "qwen3_vl+tower"
# The first two differ only in their pixels, and a block of the KV cache follows the image.
PICTURES = [[picture(0)], [picture(1)], [], [picture(2, 40, 9), picture(3, 17, 33)]]
QUESTION = "what is " + "in it " * 8


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    with (folder / "rows.jsonl").open("w") as file:
        for row, own in enumerate(PICTURES):
            names = [f"{row}-{number}.png" for number in range(len(own))]
            for image, name in zip(own, names, strict=True):
                image.save(folder / name)
            record = {"question": "<image>" * len(own) + QUESTION, "images": names, "answer": row}
            print(json.dumps(record), file=file)
    return [f"data.train_files={folder / 'rows.jsonl'}", "data.shuffle=false"]


@torch.no_grad()
def assert_sampled_as_in_transformers(folder, samples, pictures_of):
    plain = Plain(folder)
    for sample in samples:
        mask = [version >= 0 for version in sample["versions"]]
        theirs = plain.log_probs(sample["tokens"], mask, pictures_of(sample), TEMPERATURE)
        assert (torch.tensor(sample["logprobs"])[mask] - theirs).abs().max() < 1e-4


def weights(folder):
    return Plain(folder).model.state_dict()


def changed(folder, base):
    found, before = weights(folder), weights(base)
    assert found.keys() == before.keys()
    return {name for name in found if not torch.equal(found[name], before[name])}


def assert_export_repeats(run, target):
    export.run(run, target)
    assert not changed(target, run / "hf")


@pytest.mark.parametrize("trains_tower", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_run_in_pieces_with_half_written_answers(
    train, model_folder, data, tmp_path, trains_tower
):
    options = [*data, *REPEATABLE, f"model.vision.train={trains_tower}", "trainer.steps=4"]
    whole = train(1, *options, f"trainer.output_dir={tmp_path / 'whole'}", model=MODEL)
    assert_fresh_tokens_agree(whole)
    assert_sampled_as_in_transformers(
        model_folder(MODEL), dumps(whole)[0], lambda sample: PICTURES[sample["row"]]
    )
    assert any("visual" in n for n in changed(whole / "hf", model_folder(MODEL))) == trains_tower
    assert_export_repeats(whole, tmp_path / "exported")

    run = train(1, *options, "trainer.steps=2", model=MODEL)
    groups = saved_groups(run / "checkpoints" / "step_2").values()
    open_ones = [e.sequence for g in groups for e in g.episodes if e.sampled and not e.finish]
    assert {image.source for sequence in open_ones for image in sequence.images} == {""}

    shutil.copy(tmp_path / "data" / "0-0.png", kept := tmp_path / "kept.png")
    picture(9).save(tmp_path / "data" / "0-0.png")
    with pytest.raises(Exception, match="images"):
        train(1, *options, model=MODEL)
    shutil.move(kept, tmp_path / "data" / "0-0.png")
    assert_same_run(train(1, *options, model=MODEL), whole)


def test_lora_with_a_kept_cache_and_its_report(train, model_folder, data, tmp_path):
    options = [*data, "model.lora.rank=4", "rollout.partial.mode=stop", "algorithm.kl_coef=0.1"]
    options += ["rollout.partial.keep_kv=true", "rollout.max_response_length=60"]
    run = train(1, *options, model=(model := "idefics3+tower"), function=in_lockstep)
    assert_fresh_tokens_agree(run)
    assert step_metrics(run)[-1]["partial/stale_token_ratio"] > 0
    names = changed(run / "hf", model_folder(model))
    assert names and all("text_model.layers" in name for name in names)
    assert_export_repeats(run, tmp_path / "exported")
    report.run([run], page := tmp_path / "report.html")
    assert '<img src="data:image/jpeg;base64,' in page.read_text()


def test_sft_has_transformers_loss(train, model_folder, data):
    keys = ["algorithm.name=sft", "data.batch_size=4", "trainer.steps=1", "rollout.temperature=1"]
    run, plain = train(1, *data, *keys, model=MODEL), Plain(model_folder(MODEL))
    log_probs = []
    for row, own in enumerate(PICTURES):
        prompt, answer = (
            plain.prompt(*own, QUESTION),
            plain.processor.tokenizer.encode(f"{row}<end>", add_special_tokens=False),
        )
        log_probs.append(
            plain.log_probs(prompt + answer, [0] * len(prompt) + [1] * len(answer), own)
        )
    expected = -torch.cat(log_probs).mean().item()
    assert step_metrics(run)[0]["actor/sft_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("code", ["environment=FILE:Screen", "agent=FILE:browser"])
def test_episodes_that_are_shown_images(train, model_folder, code):
    options = [f"rollout.{code}".replace("FILE", seeing.__file__), "rollout.episode_workers=1"]
    options += ["reward.function=math", "reward.add_math=false", "rollout.max_response_length=150"]
    run = train(1, *options, "trainer.steps=2", model=MODEL)
    assert_fresh_tokens_agree(run)

    def frames(sample):
        pairs = zip(sample["tokens"], sample["versions"], strict=True)
        return list(map(frame, range(sum(t == IMAGE_TOKEN - 1 and v < 0 for t, v in pairs))))

    assert max(len(frames(sample)) for sample in dumps(run)[0]) == 3
    assert_sampled_as_in_transformers(model_folder(MODEL), dumps(run)[0], frames)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_on_text_alone_the_tower_is_only_carried_along(train, model_folder, tmp_path, name):
    run = train(1, "trainer.steps=2", model=(model := f"{name}+tower"))
    assert_fresh_tokens_agree(run)
    assert_sampled_as_in_transformers(model_folder(model), dumps(run)[0], lambda _: [])
    names = changed(run / "hf", model_folder(model))
    assert names and not any("vis" in name for name in names)
    assert_export_repeats(run, tmp_path / "exported")


def test_a_trained_tower_is_refused_with_lora(train, data):
    with pytest.raises(Exception, match=r"model\.vision\.train"):
        train(1, *data, "model.vision.train=true", "model.lora.rank=4", model=MODEL)


@pytest.mark.slow
def test_a_killed_run_resumes(model_folder, data, tmp_path):
    options = [*arguments(model_folder(MODEL), tmp_path, *data, *REPEATABLE), "trainer.steps=12"]
    # Every step pauses two groups, and only one row has no image.
    options += [f"rollout.partial.{key}" for key in ("mode=budget", "max_age=4", "oversample=2")]
    command = [*torchrun(2), *options, "trainer.save_every=1", "model.vision.train=true"]
    code, output = launch([*command, f"trainer.output_dir={tmp_path / 'whole'}"])
    assert code == 0, output
    job = start(command)
    wait_until((tmp_path / "run" / "checkpoints" / "step_3").exists, job)
    kill_job(job)
    finish(job)
    newest = max((tmp_path / "run" / "checkpoints").glob("step_*"))
    episodes = [episode for group in saved_groups(newest).values() for episode in group.episodes]
    assert any(e.sequence.images and e.sampled and not e.finish for e in episodes)
    code, output = launch(command)
    assert code == 0, output
    assert_same_run(tmp_path / "run", tmp_path / "whole")
