"""Checkpoints as their makers store them: quantised, and with tensors that are not trained."""

import base64
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megarl.config import ActorConfig
from megarl.models.export import write_model
from megarl.models.fit import check_layout
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.models.tokenizer import load_tokenizer
from megarl.rollout.memory import parameter_count
from megarl.utils.errors import UserError
from tests.support.models import edit_config, load_model
from tests.support.published import PUBLISHED


def copy_of(folder, target, change, **config):
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    edit_config(target, **config)
    return target


def exported(folder, target):
    spec = ModelSpec.read(folder)
    reader = WeightReader(spec)
    tensors = ((name, reader.read(name)) for name in spec.tensor_shapes())
    write_model(target, spec, (), tensors, reader)
    assert "quantization" not in (target / "config.json").read_text()
    return load_file(target / "model.safetensors")


def test_fp8_blocks_and_a_prediction_layer(model_folder, tmp_path):
    """As DeepSeek-V3's files have them. The last block of a matrix may be a partial one."""
    expected = {}

    def quantise(tensors):
        tensors["model.layers.4.eh_proj.weight"] = torch.randn(64, 128)
        expected.update(tensors)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            scales = torch.rand(-(-rows // 48), -(-columns // 32)) + 0.5
            tensors[name], tensors[f"{name}_scale_inv"] = (
                tensors[name].to(torch.float8_e4m3fn),
                scales,
            )
            expected[name] = (
                tensors[name].float() * scales.kron(torch.ones(48, 32))[:rows, :columns]
            )

    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 32]}
    folder = copy_of(
        model_folder("deepseek_v3"), tmp_path / "fp8", quantise, quantization_config=method
    )
    torch.testing.assert_close(exported(folder, tmp_path / "hf"), expected)


def test_mxfp4_as_transformers_reads_it(model_folder, tmp_path):
    expected = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 128, blocks.shape[:-1], dtype=torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    method = {"quant_method": "mxfp4"}
    folder = copy_of(
        model_folder("gpt_oss"), tmp_path / "fp4", quantise, quantization_config=method
    )
    exported(folder, tmp_path / "hf")
    found = load_model(tmp_path / "hf").state_dict()
    assert len(expected) == 8 and all(torch.equal(found[k], v) for k, v in expected.items())


def test_fp8_without_its_scales_is_refused(model_folder, tmp_path):
    def quantise(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)

    with pytest.raises(UserError, match="lack its scales"):
        WeightReader(ModelSpec.read(copy_of(model_folder("olmo2"), tmp_path / "fp8", quantise)))


def transposed_stacks(tensors):
    return {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}


def test_qwen3_vl_moes_stacks_are_read_either_way_and_exported_as_published(model_folder, tmp_path):
    saved = model_folder("qwen3_vl_moe+tower")
    published = copy_of(saved, tmp_path / "published", lambda t: t.update(transposed_stacks(t)))
    expected = load_file(published / "model.safetensors")
    assert expected["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 64, 192)
    for number, folder in enumerate((saved, published)):
        torch.testing.assert_close(exported(folder, tmp_path / str(number)), expected)


def test_a_square_stack_means_what_it_does_in_transformers(model_folder, tmp_path):
    def narrow(tensors):
        for name in transposed_stacks(tensors):
            shape = (4, 64, 64) if name.endswith("gate_up_proj") else (4, 64, 32)
            tensors[name] = torch.randn(shape)

    source = model_folder("qwen3_vl_moe+tower")
    text = json.loads((source / "config.json").read_text())["text_config"]
    text["moe_intermediate_size"] = 32
    folder = copy_of(source, tmp_path / "square", narrow, text_config=text)
    theirs = load_model(folder).state_dict()
    ours = WeightReader(ModelSpec.read(folder)).read("model.layers.0.mlp.experts.1.up_proj.weight")
    assert torch.equal(
        ours, theirs["model.language_model.layers.0.mlp.experts.gate_up_proj"][1, 32:]
    )
    exported(folder, tmp_path / "hf")
    torch.testing.assert_close(load_model(tmp_path / "hf").state_dict(), theirs)


def test_stacks_in_fp8(model_folder, tmp_path):
    expected = {}

    def quantise(tensors):
        expected.update(tensors)
        for name, stack in transposed_stacks(tensors).items():
            scales = torch.rand(4, stack.shape[1] // 32, stack.shape[2] // 16) + 0.5
            tensors[name] = stack.to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            expected[name] = tensors[name].float() * scales.kron(torch.ones(1, 32, 16))

    method = {"quant_method": "fp8", "weight_block_size": [32, 16]}
    source = model_folder("qwen3_vl_moe+tower")
    folder = copy_of(source, tmp_path / "fp8", quantise, quantization_config=method)
    torch.testing.assert_close(exported(folder, tmp_path / "hf"), expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_next", "mtp.layers.0.self_attn.q_proj.weight"),
        ("glm4_moe_lite", "model.layers.4.eh_proj.weight"),
        ("gemma4", "model.language_model.layers.4.self_attn.k_proj.weight"),
        ("gemma4", "model.audio_tower.layers.0.lconv1d.linear_start.input_max"),
    ],
)
def test_a_tensor_that_is_not_used_goes_into_the_export(model_folder, tmp_path, family, name):
    folder = copy_of(
        model_folder(family), tmp_path / "in", lambda t: t.update({name: torch.rand(())})
    )
    assert WeightReader(ModelSpec.read(folder)).fingerprint()
    expected = load_file(folder / "model.safetensors")
    torch.testing.assert_close(exported(folder, tmp_path / "hf"), expected)


def test_kimi_is_read_and_exported_without_its_code(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = copy_of(model_folder("kimi_k2"), tmp_path / "kimi", lambda _: None, auto_map=code)
    for name in ("own.py", "tokenization_kimi.py"):
        (folder / name).write_text("raise SystemExit('code from the folder has run')")
    (folder / "tokenizer.json").unlink()
    lines = [f"{base64.b64encode(bytes([byte])).decode()} {byte}" for byte in range(256)]
    (folder / "tiktoken.model").write_text("\n".join(lines))
    tokenizer = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {258: {"content": "<|im_end|>", "special": True}},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    exported(folder, tmp_path / "hf")
    for each in (folder, tmp_path / "hf"):
        assert load_tokenizer(each).encode("a<|im_end|>") == [97, 258]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(model.state_dict(), load_model(folder).state_dict())


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configs")
@pytest.mark.parametrize(
    ("name", "parameters"),  # as transformers counts them, without a vision tower
    [("Kimi-K2-Instruct", 1_026_408_209_408), ("Qwen3-VL-30B-A3B-Instruct", 30_532_122_624)],
)
def test_a_published_config(name, parameters):
    assert parameter_count(ModelSpec.read(PUBLISHED / name)) == parameters


_SCALED = {"rope_type": "proportional", "rope_theta": 100.0, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_next", {"decoder_sparse_step": 2}),
        ("qwen3_next", {"mlp_only_layers": [0]}),
        ("qwen3_next", {"num_experts": 0}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse", "sparse"]}),
        ("glm4_moe_lite", {"first_k_dense_replace": 2}),
        ("glm4_moe_lite", {"rope_interleave": False}),
        ("kimi_k2", {"quantization_config": {"quant_method": "compressed-tensors"}}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 3}),
        ("gemma4_text", {"vocab_size_per_layer_input": 50}),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 128}}}),
        ("gemma4_text", {"per_layer_config": {"1": {"intermediate_size": 32}}}),
        (
            "gemma4_text",
            {"rope_parameters": dict.fromkeys(["full_attention", "sliding_attention"], _SCALED)},
        ),
    ],
)
def test_a_setting_that_would_be_computed_wrongly_is_refused(
    model_folder, tmp_path, family, changes
):
    shutil.copy(model_folder(family) / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    (key,) = changes
    with pytest.raises(UserError, match=rf"config\.json: {re.escape(key)}"):
        ModelSpec.read(tmp_path)


def test_stages_that_pass_on_more_than_hidden_states_cannot_be_interleaved(model_folder):
    actor = ActorConfig(pipeline_parallel=2, virtual_pipeline=2)
    with pytest.raises(UserError, match=r"actor\.virtual_pipeline is not supported"):
        check_layout(ModelSpec.read(model_folder("gemma4")), actor)
