"""Checkpoints as their makers store them: quantised, and with tensors that are not trained."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megarl.models.export import write_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError
from tests.support.models import edit_config, load_model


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
