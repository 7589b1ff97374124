"""Whole runs of each family: the engine must follow the trainer through its updates."""

import contextlib
import io
import json

import pytest

from megarl.config import load_config
from tests.support.families import FAMILIES, TOWERS, WITH_EXPERTS
from tests.support.runs import arguments, forget_parallel_state, step_metrics

slow = pytest.mark.slow


def assert_agreement(run, name, record_property):
    lines = step_metrics(run)
    assert len(lines) == 3 and all(line["actor/grad_norm"] > 0 for line in lines)
    is_rounded = name.startswith(("qwen3_5", "qwen3_next"))  # their engines are in bfloat16
    kind, limit = ("mean", 0.005) if is_rounded else ("max", 1e-4)
    if name in ("kimi_k2", "glm4_moe_lite"):  # vLLM's own epsilon for the latents would give 1e-4
        limit = 1e-5
    gap = max(line[f"training/rollout_probs_diff_{kind}"] for line in lines)
    record_property("gap", gap)
    assert gap < limit


def each(*quick):
    names = [*FAMILIES, *TOWERS, "qwen3_vl_moe+tower"]  # the last on text
    return [pytest.param(n, marks=() if n in quick else slow) for n in names]


@pytest.mark.parametrize("name", each("qwen3_5_moe", "deepseek_v3", "gpt_oss", "gemma3"))
def test_engine_and_trainer_agree(train, name, record_property):
    assert_agreement(train(1, model=name), name, record_property)


@pytest.mark.parametrize(
    "lora", ["model.lora.rank=0", pytest.param("model.lora.rank=4", marks=slow)]
)
@pytest.mark.parametrize("name", each("qwen3_5"))
def test_a_resume_at_another_layout(train, name, lora, record_property):
    train(
        2,
        lora,
        "actor.tensor_parallel=2",
        "rollout.tensor_parallel=2",
        "trainer.steps=1",
        model=name,
    )
    assert_agreement(train(2, lora, "actor.pipeline_parallel=2", model=name), name, record_property)


def output_of(world, command, keys, *options):
    from megarl.cli import doctor, selftest

    forget_parallel_state()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        {"doctor": doctor, "selftest": selftest}[command].run(
            load_config(None, keys), world, *options
        )
    return output.getvalue()


@slow
@pytest.mark.parametrize("name", [*FAMILIES, *TOWERS])
def test_the_doctor_compares_each_layer(ranks, model_folder, tmp_path, name):
    output = ranks(1).run(
        output_of, "doctor", arguments(model_folder(name), tmp_path), 1, None, True
    )[0]
    assert output.count("of transformers throughout") == 2 and "memory: about" in output
    assert "dry run failed" not in output


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_selftest_takes_a_family(ranks, tmp_path, name):
    keys = [
        f"trainer.output_dir={tmp_path}",
        "actor.tensor_parallel=2",
        "rollout.tensor_parallel=2",
    ]
    ranks(2).run(output_of, "selftest", keys, (), name)
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert report["passed"] and all(name in check["name"] for check in report["checks"])
    assert len(report["checks"]) == (3 if name in WITH_EXPERTS else 2)
