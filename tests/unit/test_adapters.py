"""LoRA without a trainer: the merge in bfloat16, and adapters to and from PEFT."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megarl.config.schema.model import LoraConfig
from megarl.models import adapter_start, adapters
from megarl.models.adapter_export import why_no_adapter, write_adapter
from megarl.models.export import write_model
from megarl.models.reader import WeightReader
from megarl.models.rounding import round_stochastically
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError
from tests.support.adapters import (
    base_and_adapted,
    bfloat16_values,
    share_of_effect,
    starting_from,
    write_peft_adapter,
)
from tests.support.models import VOCAB, load_model

TOKENS = torch.randint(3, 70, (4, 50), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def exported(folder, tensors, target):
    spec = ModelSpec.read(folder)
    write_model(target, spec, (), tensors, WeightReader(spec))
    return load_model(target)


@pytest.mark.parametrize("value", [1.0, -1.0, 0.03125])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.9])
def test_rounding_goes_up_as_often_as_the_remainder_says(value, fraction):
    spacing = value / 128
    rounded = round_stochastically("w", torch.full((512, 512), value + fraction * spacing))
    steps = (rounded.float() - value) / spacing
    assert set(steps.unique().tolist()) == ({0, 1} if fraction else {0})
    assert steps.mean() == pytest.approx(fraction, abs=0.003)


def test_rounding_depends_on_nothing_but_its_arguments():
    matrix = torch.randn(40, 30)
    state = torch.get_rng_state()
    first = round_stochastically("w", matrix)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    assert torch.equal(first, round_stochastically("w", matrix.T.contiguous().T))
    assert not torch.equal(first, round_stochastically("other", matrix))


@pytest.mark.parametrize("size", [5e-5, 2e-4])
def test_a_merge_in_bfloat16_keeps_a_small_adapter(model_folder, tmp_path, size):
    folder = model_folder("qwen2")
    base, adapted = base_and_adapted(folder, tmp_path / "start", size)
    merged = adapters.starting_policy(starting_from(folder, tmp_path / "start"), torch.bfloat16)
    ends = logits(base), logits(adapted)
    found = logits(exported(folder, merged, tmp_path / "hf"))
    assert share_of_effect(found, *ends) == pytest.approx(1, abs=0.1)
    to_nearest = logits(bfloat16_values(adapted.merge_and_unload()))
    assert share_of_effect(to_nearest, *ends) < 0.7


@pytest.mark.parametrize(
    ("name", "experts"),
    [
        ("qwen3_5", False),
        ("qwen3_5_moe", False),
        ("gemma3", False),
        ("gpt_oss", False),
        ("mixtral", True),
        ("deepseek_v3", True),
    ],
)
def test_a_written_adapter_is_the_merged_model_in_peft(model_folder, tmp_path, name, experts):
    folder = model_folder(name)
    plain = ModelSpec.read(folder)
    spec = replace(plain.with_adapters(2, 4), lora_experts=experts)
    matrices = {name: torch.randn(shape) / 10 for name, shape in spec.tensor_shapes().items()}
    write_adapter(tmp_path / "adapter", spec, str(folder), matrices.items())
    merged = adapters.merged_into_files(spec, matrices.items(), WeightReader(plain), torch.float32)
    expected = logits(exported(folder, merged, tmp_path / "hf"))
    assert (expected - logits(load_model(folder))).abs().max() > 0.5
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        peft.PeftModel.from_pretrained(load_model(folder), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=0)
    again = adapters.starting_policy(starting_from(folder, tmp_path / "adapter"), torch.float32)
    assert torch.equal(logits(exported(folder, again, tmp_path / "again")), expected)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe"])
def test_adapters_that_peft_would_ignore_are_not_written(model_folder, tmp_path, name):
    spec = replace(ModelSpec.read(model_folder(name)).with_adapters(2, 4), lora_experts=True)
    assert "model.lora.experts" in why_no_adapter(spec)
    with pytest.raises(UserError, match=r"model\.lora\.experts"):
        write_adapter(tmp_path / "adapter", spec, "base", ())
    assert not list(tmp_path.iterdir())


def causal_lm(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "load", "settings"),
    [
        ("llama", causal_lm, {"use_rslora": True}),
        ("llama", causal_lm, {"init_lora_weights": "gaussian", "target_modules": ["v_proj"]}),
        ("llama", causal_lm, {"init_lora_weights": "orthogonal"}),
        ("llama", causal_lm, {"init_lora_weights": "mica"}),
        ("qwen3_5", causal_lm, {}),
        ("qwen3_5", load_model, {"exclude_modules": ".*visual.*"}),
        ("qwen2_5_vl+tower", load_model, {"target_modules": ["q_proj", "o_proj"]}),
        ("idefics3+tower", load_model, {"target_modules": ["gate_proj"]}),
        ("gemma3", causal_lm, {"exclude_modules": ".*vision_tower.*"}),
    ],
)
def test_a_start_from_pefts_adapter_is_pefts_model(model_folder, tmp_path, name, load, settings):
    folder = model_folder(name)
    adapted = write_peft_adapter(load(folder), tmp_path / "start", **settings)
    merged = adapters.starting_policy(starting_from(folder, tmp_path / "start"), torch.float32)
    found = logits(exported(folder, merged, tmp_path / "hf"))
    torch.testing.assert_close(found, logits(adapted), atol=1e-3, rtol=0)
    assert (found - logits(load(folder))).abs().max() > 0.02


def test_adapters_in_a_tower_are_dropped_only_if_they_are_untrained(model_folder, tmp_path):
    folder = model_folder("gemma3")
    write_peft_adapter(load_model(folder), tmp_path, target_modules=["q_proj"])
    spec = starting_from(folder, tmp_path)
    with pytest.raises(UserError, match=r"target_modules covers .*vision_tower"):
        adapter_start.check(spec, print)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    untrained = {
        name: tensor * 0 if "vision_tower" in name and "lora_B" in name else tensor.clone()
        for name, tensor in tensors.items()
    }
    save_file(untrained, tmp_path / "adapter_model.safetensors")
    assert len(adapter_start.load(spec)) == 2 * spec.layers


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [VOCAB - 1]},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"rank_pattern": {"q_proj": 2}},
        {"layer_replication": [(0, 4), (3, 4)]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_more_than_plain_lora_is_refused_by_its_setting(model_folder, tmp_path, settings):
    folder = model_folder("qwen2")
    write_peft_adapter(load_model(folder), tmp_path, **settings)
    (setting,) = settings
    with pytest.raises(UserError, match=rf"model\.lora\.adapter: .*\b{setting}\b"):
        adapter_start.check(starting_from(folder, tmp_path), print)


def test_an_adapter_that_does_not_fit_is_refused(model_folder, tmp_path):
    write_peft_adapter(load_model(model_folder("llama")), tmp_path)
    with pytest.raises(UserError, match="of shape"):
        adapter_start.check(starting_from(model_folder("qwen2"), tmp_path), print)
    with pytest.raises(UserError, match="rank=8, but the adapter's is 4"):
        adapter_start.settled(LoraConfig(rank=8, adapter=str(tmp_path)))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(UserError, match="peft_type=IA3"):
        adapter_start.settled(LoraConfig(adapter=str(tmp_path)))


def test_an_adapters_fingerprint_follows_its_values(model_folder, tmp_path):
    folder = model_folder("llama")
    found = {}
    for name, size in {"first": 0.1, "copy": 0.1, "other": 0.2}.items():
        write_peft_adapter(load_model(folder), tmp_path / name, size)
        found[name] = adapter_start.fingerprint(starting_from(folder, tmp_path / name))
    assert found["first"] == found["copy"] != found["other"]
