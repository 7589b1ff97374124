"""Whole runs with top-k and top-p, a changed config.json, and a start from an adapter."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from megarl.cli import export
from megarl.models.files import find_model
from megarl.models.overrides import overridden
from megarl.utils.errors import UserError
from tests.support import oracle
from tests.support.models import load_model
from tests.support.runs import TEMPERATURE, assert_replays, dumps, step_metrics


def test_top_k_and_top_p_at_tp2(train, model_folder, record_property):
    keys = ["rollout.top_k=30", "rollout.top_p=0.8", "actor.tensor_parallel=2", "trainer.steps=1"]
    run = train(2, *keys, "rollout.tensor_parallel=2", "algorithm.kl_coef=0.1")
    (metrics,) = step_metrics(run)
    record_property("difference", metrics["training/rollout_probs_diff_max"])
    assert metrics["training/rollout_probs_diff_max"] < 1e-4 and metrics["actor/kl_loss"] < 1e-9
    assert_replays(model_folder("llama"), run, kl_coef=0.1, top=(30, 0.8))


def test_a_start_from_pefts_adapter_with_a_changed_config(train, model_folder, tmp_path):
    changed = tmp_path / "changed"
    changed.mkdir()
    overridden(find_model(str(model_folder("llama"))), {"rope_theta": 50.0}, changed)
    lora = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(load_model(changed), lora)
    assert model.config.rope_parameters["rope_theta"] == 50
    model.save_pretrained(tmp_path / "start")
    keys = [f"model.lora.adapter={tmp_path / 'start'}", "model.overrides.rope_theta=50.0"]
    keys += ["model.overrides.max_position_embeddings=512", "rollout.max_total_length=400"]
    run = train(1, *keys, "trainer.steps=1", "actor.adam_betas=[0.5,0.9]", "actor.adam_eps=1")

    (metrics,), loss = step_metrics(run), oracle.grpo_loss(model, dumps(run)[0], TEMPERATURE)
    assert metrics["training/rollout_probs_diff_max"] < 1e-4
    gradients = oracle.gradients(model, loss)
    assert metrics["actor/grad_norm"] == pytest.approx(oracle.norm(gradients), rel=1e-3)
    files = (
        folder / "adapter_model.safetensors" for folder in (tmp_path / "start", run / "adapter")
    )
    before, after = map(load_file, files)
    assert max((after[name] - before[name]).abs().max() for name in before) < 5e-4  # eps damps it
    export.run(run, tmp_path / "exported")
    for folder in (run / "hf", tmp_path / "exported"):
        assert json.loads((folder / "config.json").read_text())["max_position_embeddings"] == 512


def test_adapters_on_experts_and_the_routers_z_loss(train, model_folder):
    keys = ["model.lora.rank=2", "model.lora.alpha=2", "model.lora.experts=true", "trainer.steps=1"]
    keys += ["actor.expert_parallel=2", "actor.tensor_parallel=2", "actor.weight_decay=0"]
    run = train(
        2, *keys, "actor.moe_z_coef=0.5", "actor.max_tokens_per_microbatch=1", model="qwen3_moe"
    )
    adapter = load_file(run / "adapter" / "adapter_model.safetensors")
    model, (samples,) = load_model(model_folder("qwen3_moe")), dumps(run)
    logits = [
        torch.stack(
            model(torch.tensor([s["tokens"][:-1]]), output_router_logits=True).router_logits
        )
        for s in samples
    ]
    z_loss = torch.cat(logits, dim=1).logsumexp(-1).square().mean(1).sum()
    whole = oracle.gradients(model, oracle.grpo_loss(model, samples, TEMPERATURE) + 0.5 * z_loss)
    # B starts at 0, so A has no gradient yet, and B's is the weight's times A.
    of_b = {
        name: whole[name.removeprefix("base_model.model.").replace(".lora_A", "")] @ a.T
        for name, a in adapter.items()
        if ".lora_A." in name
    }
    assert sum(".experts." in name for name in of_b) == 4 * 4 * 3
    assert step_metrics(run)[0]["actor/grad_norm"] == pytest.approx(oracle.norm(of_b), rel=1e-3)
    for name, gradient in of_b.items():  # Adam's first step is against the sign
        is_clear = gradient.abs() > 1e-5
        assert (adapter[name.replace("_A.", "_B.")].sign() == -gradient.sign())[is_clear].all()


def test_an_override_that_the_model_lacks_is_refused(model_folder, tmp_path):
    with pytest.raises(UserError, match=r"model\.overrides\.max_positions: .* no such entry"):
        overridden(find_model(str(model_folder("llama"))), {"max_positions": 1}, tmp_path)
