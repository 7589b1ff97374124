"""Whole LoRA runs in bfloat16, and from an adapter of PEFT's."""

import peft
import pytest

from megarl.cli import export
from tests.support import oracle
from tests.support.adapters import write_peft_adapter
from tests.support.models import load_model
from tests.support.runs import TEMPERATURE, assert_same_run, dumps, step_metrics


def test_in_bfloat16_a_resume_and_every_export_have_the_same_bits(train, tmp_path):
    keys = ["model.dtype=bfloat16", "model.lora.rank=4", "actor.lr=1e-4", "trainer.steps=2"]
    keys += ["rollout.deterministic=true", "algorithm.kl_coef=0.1"]
    whole = train(1, *keys, f"trainer.output_dir={tmp_path / 'whole'}")
    train(1, *keys, "trainer.steps=1")
    run = train(1, *keys)
    assert_same_run(run, whole)
    assert step_metrics(run)[0]["actor/kl_loss"] == 0  # a new adapter changes nothing at all
    files = {"hf": "model.safetensors", "adapter": "adapter_model.safetensors"}
    for name, file in files.items():
        export.run(run, tmp_path / name, as_adapter=name == "adapter")
        assert (tmp_path / name / file).read_bytes() == (run / name / file).read_bytes()


def test_the_starting_adapter_is_the_reference_after_a_resume_too(train, model_folder, tmp_path):
    base = model_folder("llama")
    reference = write_peft_adapter(load_model(base), tmp_path / "start")
    keys = [f"model.lora.adapter={tmp_path / 'start'}", "algorithm.kl_coef=1", "actor.lr=3e-3"]
    run = train(1, *keys, "trainer.steps=1")
    policy = peft.PeftModel.from_pretrained(load_model(base), run / "adapter", is_trainable=True)
    train(2, *keys, "trainer.steps=2", "actor.tensor_parallel=2")
    first, second = step_metrics(run)
    assert first["actor/kl_loss"] < 1e-9
    assert second["actor/kl_loss"] > 1e-4
    loss = oracle.grpo_loss(policy, dumps(run)[1], TEMPERATURE, reference=reference, kl_coef=1)
    expected = oracle.norm(oracle.gradients(policy, loss))
    assert second["actor/grad_norm"] == pytest.approx(expected, rel=1e-3)
