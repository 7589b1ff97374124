import re
import shutil
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.models import export
from megarl.models.files import find_model
from megarl.models.reader import WeightReader
from megarl.renderers.chat import Renderer
from megarl.utils.errors import UserError
from tests.support.models import edit_config, load_model


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder("llama3"), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard"}, "knows model_type='unheard', and megarl runs no code"),
        ({"architectures": ["LlamaModel"]}, "architectures=['LlamaModel']"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "new"}}, "rope_type='new'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"num_hidden_layers": 5}, "lack the tensor model.layers.4."),
        ({"num_hidden_layers": 3}, "no place for the tensor model.layers.3."),
        ({"intermediate_size": 64}, "has shape (80, 48); config.json says (64, 48)"),
        ({"tie_word_embeddings": True}, "a different lm_head.weight"),
    ],
)
def test_an_unsupported_or_wrong_config_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=re.escape(message)):
        WeightReader(find_model(str(folder)))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("config.json", "cannot read"), ("*.safetensors", "has neither"), ("tok*", "no tokenizer")],
)
def test_a_missing_file_is_named(folder, pattern, message):
    for path in folder.glob(pattern):
        path.unlink()
    with pytest.raises(UserError, match=message):
        spec = find_model(str(folder))
        WeightReader(spec)
        Renderer(spec)


def test_a_tied_model_may_carry_a_copy_of_its_head(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True)
    spec = find_model(str(folder))
    assert WeightReader(spec).paths and "lm_head.weight" not in spec.tensor_shapes()


def test_layouts(folder):
    edit_config(folder, num_hidden_layers=30)
    spec = find_model(str(folder))
    assert spec.stage_sizes(4) == [7, 8, 8, 7]
    assert all(sum(spec.stage_sizes(stages)) == 30 for stages in range(1, 31))
    with pytest.raises(UserError, match="more than this model's 30 layers"):
        spec.stage_sizes(31)
    with pytest.raises(UserError, match=r"key=3 does not fit .* Use one of: 1, 2, 4\."):
        spec.check_tensor_parallel("key", 3)


def test_a_large_export_is_written_in_shards(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    spec, tensors = find_model(str(folder)), load_file(folder / "model.safetensors")
    export.write_model(tmp_path / "hf", spec, (), tensors.items())
    assert len(WeightReader(find_model(str(tmp_path / "hf"))).paths) > 3
    loaded = load_model(tmp_path / "hf").state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("llama", "llama with 4 layers, checksum eb145baa"),
        ("llama3", "llama with 4 layers, checksum 9e8673c9"),
        ("qwen2", "qwen2 with 4 layers, checksum 09bfece7"),
        ("qwen3", "qwen3 with 4 layers, checksum a363417c"),
        ("mistral", "mistral with 4 layers, checksum cf55bb3e"),
        ("mixtral", "mixtral with 4 layers, checksum d708d335"),
        ("qwen3_moe", "qwen3_moe with 4 layers, checksum 8060d066"),
    ],
)
def test_fingerprints_are_those_of_release_0_1(model_folder, tmp_path, name, released):
    """Or its checkpoints are refused. Weights follow from names, not from torch's generator."""
    folder = shutil.copytree(model_folder(name), tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file).items()
        save_file({k: torch.full_like(v, zlib.crc32(k.encode()) % 1000) for k, v in tensors}, file)
    assert WeightReader(find_model(str(folder))).fingerprint() == released
