"""The folder that vLLM starts from. Its path is in the key of vLLM's compile cache."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from megarl.config.schema.model import VisionConfig
from megarl.distributed import device
from megarl.models.overrides import overridden
from megarl.models.spec import ModelSpec
from megarl.rollout.engine_model import config_folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(device, "is_gpu", lambda: True)
    return tmp_path / "cache"


def folder_of(spec):
    with config_folder(spec) as folder:
        assert json.loads(Path(folder, "config.json").read_text())["architectures"]
        return Path(folder)


def test_ranks_that_start_together_get_one_lasting_folder(cache, model_folder):
    spec = ModelSpec.read(model_folder("qwen3_vl+tower")).with_tower(VisionConfig())
    with ThreadPoolExecutor(8) as threads:
        (folder,) = set(threads.map(folder_of, [spec] * 16))
    assert list(folder.parent.iterdir()) == [folder] and cache in folder.parents
    assert (folder / "preprocessor_config.json").exists()
    assert not list(folder.glob("*.safetensors"))


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_the_folder_follows_the_overrides_and_not_the_launch(
    cache, model_folder, tmp_path_factory, name
):
    def launch(epsilon):
        spec = ModelSpec.read(model_folder(name))
        changes = {"rms_norm_eps": epsilon}
        return folder_of(overridden(spec, changes, tmp_path_factory.mktemp("launch")))

    folder = launch(1e-4)
    assert folder == launch(1e-4) != launch(1e-5)
    assert json.loads((folder / "config.json").read_text())["rms_norm_eps"] == 1e-4
    assert (folder / "model.safetensors").exists() == (name == "llama")


def test_a_cache_that_is_damaged_or_cannot_be_written_is_not_used(cache, model_folder, monkeypatch):
    spec = ModelSpec.read(model_folder("qwen3_5"))
    (folder_of(spec) / "config.json").unlink()
    assert cache not in folder_of(spec).parents
    (cache / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(cache / "file"))
    assert cache not in folder_of(spec).parents
