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
CLOCKED = ("timing_s/", "perf/throughput", "perf/peak_memory_gb", "perf/mfu/")
MAY_FALL = ("perf/computed_tokens", "perf/update_tflop")


def command_of(name):
    return json.loads((RELEASE / name / "command.json").read_text())


def checkpoint_of(name):
    return RELEASE / name / "run" / "checkpoints" / f"step_{command_of(name)['saved_step']}"


def assert_same_samples(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for field, value in theirs.items():
            if field in ("logprobs", "reward", "advantage"):
                value = pytest.approx(value, rel=1e-4, abs=1e-5)
            assert ours[field] == value, (theirs["group"], theirs["sample"], field)


def assert_same_metrics(found, expected):
    for name, value in expected.items():
        where = f"{name} in step {expected['step']}"
        if name.startswith(CLOCKED):
            assert found[name] >= 0, where
        elif name in MAY_FALL:
            assert 0 < found[name] <= value * (1 + 1e-6), where
        else:  # some metrics, such as a mismatch, are nothing but rounding
            assert found[name] == pytest.approx(value, rel=1e-4, abs=1e-5), where


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on_as_it_did(ranks, tmp_path, name):
    command, expected = command_of(name), RELEASE / name / "expected"
    run = shutil.copytree(RELEASE / name / "run", tmp_path / "run")
    overrides = [*command["overrides"], "trainer.dump_samples=true", f"trainer.output_dir={run}"]
    ranks(command["ranks"]).run(train_in_place, overrides)

    assert not (run / "earlier").exists(), "the run started over"
    metrics = read_lines(expected / "metrics.jsonl")
    for step in range(command["saved_step"] + 1, metrics[-1]["step"] + 1):
        dump = f"samples/step_{step}.jsonl"
        assert_same_samples(read_lines(run / dump), read_lines(expected / dump))
    for ours, theirs in zip(read_lines(run / "metrics.jsonl"), metrics, strict=True):
        assert_same_metrics(ours, theirs)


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


def test_a_format_2_checkpoint_opens_with_its_environments(ranks, tmp_path):
    """See tests/fixtures/format_2/README.md."""
    fixture = ROOT / "tests" / "fixtures" / "format_2"
    (saved,) = json.loads((fixture / "step_1" / "pool" / "part_0.json").read_text())[:1]
    overrides = json.loads((fixture / "command.json").read_text())
    overrides += [f"trainer.resume={fixture / 'step_1'}", f"trainer.output_dir={tmp_path}"]
    ranks(1).run(train_in_place, [*overrides, "trainer.steps=3", "trainer.dump_samples=true"])
    assert any(sample["environment"] and sample["rewards"] for sample in saved["samples"])
    assert read_lines(tmp_path / "metrics.jsonl")[1]["partial/restarted_episodes"] == 0
    lines = [line for n in (2, 3) for line in read_lines(tmp_path / f"samples/step_{n}.jsonl")]
    trained = [line for line in lines if line["group"] == saved["id"]]
    for line, sample in zip(trained, saved["samples"], strict=True):
        assert line["tokens"][: len(sample["tokens"])] == sample["tokens"]
