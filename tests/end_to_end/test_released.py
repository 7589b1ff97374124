"""What release 0.1 wrote and accepted keeps working. See tests/fixtures/release_0_1/README.md.

These tests use only what users rely on: commands, config keys, files and metric names.
"""

import json
import operator
import shutil
import sys

import pytest
from safetensors.numpy import load_file

from megarl.config import load_config
from tests.support.runs import finish, read_lines, start, train_in_place
from tests.support.worlds import ROOT

RELEASE = ROOT / "tests" / "fixtures" / "release_0_1"
RUNS = ("dapo", "ppo_lora", "custom")
DEFAULTS = json.loads((RELEASE / "config_defaults.json").read_text())


def command_of(name):
    return json.loads((RELEASE / name / "command.json").read_text())


def checkpoint_of(name):
    return RELEASE / name / "run" / "checkpoints" / f"step_{command_of(name)['saved_step']}"


def assert_carried_tokens_were_kept(checkpoint, lines):
    """Returns how many of the checkpoint's samples have been trained since."""
    trained = {(line["group"], line["sample"]): line["tokens"] for line in lines}
    groups = [g for part in checkpoint.glob("pool/*.json") for g in json.loads(part.read_text())]
    saved = {(g["id"], i): s["tokens"] for g in groups for i, s in enumerate(g["samples"])}
    for id in saved.keys() & trained.keys():
        assert trained[id][: len(saved[id])] == saved[id]
    return len(saved.keys() & trained.keys())


def lines_after(run, step):
    files = (file for file in run.glob("samples/*.jsonl") if int(file.stem[5:]) > step)
    return [line for file in files for line in read_lines(file)]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on_with_its_rows_answers_and_metrics(ranks, tmp_path, name):
    command, expected = command_of(name), RELEASE / name / "expected"
    run = shutil.copytree(RELEASE / name / "run", tmp_path / "run")
    overrides = [*command["overrides"], "trainer.dump_samples=true", f"trainer.output_dir={run}"]
    ranks(command["ranks"]).run(train_in_place, overrides)

    assert not (run / "earlier").exists(), "the run started over"
    lines = lines_after(run, command["saved_step"])
    assert assert_carried_tokens_were_kept(checkpoint_of(name), lines)
    prompts = {line["group"]: line["prompt"] for line in lines_after(expected, 0)}
    shared = [line for line in lines if line["group"] in prompts]
    assert shared and all(line["prompt"] == prompts[line["group"]] for line in shared)
    logs = (read_lines(folder / "metrics.jsonl") for folder in (run, expected))
    for ours, theirs in zip(*logs, strict=True):
        assert ours.keys() >= theirs.keys()


def test_a_request_has_the_seed_that_stored_runs_gave_it():
    from megarl.rollout.sampling import Sampling
    from megarl.types import Episode

    sampling = Sampling(1, 1.0, 9, 99, (), seed=7)
    assert sampling.request_seed((12, 3), Episode.from_prompt([0] * 5)) == 45784589709290839


def values_of(config):
    return {key: operator.attrgetter(key)(config) for key in DEFAULTS}


def test_every_released_key_keeps_its_default():
    assert values_of(load_config(None, [])) == DEFAULTS
    written_out = [f"{key}={json.dumps(value)}" for key, value in DEFAULTS.items() if value != {}]
    assert values_of(load_config(None, written_out)) == DEFAULTS


@pytest.mark.parametrize("name", RUNS)
def test_a_released_config_file_loads(name):
    config = load_config(str(RELEASE / name / "run" / "config.yaml"), [])
    manifest = json.loads((checkpoint_of(name) / "manifest.json").read_text())
    assert values_of(config) == manifest["config"]


def test_the_math_reward_keeps_its_import_path():
    from megarl.tasks.math import compute_score

    row = {"data_source": "gsm8k", "ground_truth": "72", "extra_info": {}}
    assert compute_score(solution_str="So it is 72.", **row) == 1
    assert compute_score(solution_str="So it is 72.", strict=True, **row) == 0


def test_report_and_export_open_released_runs(tmp_path):
    folders = {name: RELEASE / name / "run" for name in RUNS}
    weights = {
        "dapo": folders["dapo"] / "hf" / "model.safetensors",
        "ppo_lora": RELEASE / "ppo_lora" / "expected" / "exported.safetensors",
    }
    commands = [["export", folders[name], tmp_path / name] for name in weights]
    commands.append(["report", *folders.values(), "--output", tmp_path / "report.html"])
    jobs = [start([sys.executable, "-m", "megarl", *command], cwd=ROOT) for command in commands]
    for code, output in list(map(finish, jobs)):
        assert code == 0, output

    page = (tmp_path / "report.html").read_text()
    for text in (*map(str, folders.values()), "val-core/words/reward/mean@2", "Answers in step 2"):
        assert text in page
    for name, file in weights.items():
        found, expected = load_file(tmp_path / name / "model.safetensors"), load_file(file)
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert found[key] == pytest.approx(tensor, abs=1e-7), key


@pytest.mark.parametrize("format", [2, 3])
def test_a_checkpoint_opens_with_its_environments(ranks, tmp_path, format):
    """See the README.md of each fixture."""
    fixture = ROOT / "tests" / "fixtures" / f"format_{format}"
    overrides = json.loads((fixture / "command.json").read_text())
    overrides += [f"trainer.resume={fixture / 'step_1'}", f"trainer.output_dir={tmp_path}"]
    ranks(1).run(train_in_place, [*overrides, "trainer.steps=3", "trainer.dump_samples=true"])
    assert read_lines(tmp_path / "metrics.jsonl")[1]["partial/restarted_episodes"] == 0
    assert assert_carried_tokens_were_kept(fixture / "step_1", lines_after(tmp_path, 1)) >= 4
