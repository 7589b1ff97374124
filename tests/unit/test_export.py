"""What an export holds beside the weights: stop tokens, the tokenizer and the image processor."""

import json
import shutil

import pytest
import torch
import transformers

from megarl.cli import export as export_command
from megarl.config.schema.model import VisionConfig
from megarl.models.export import export, write_description, write_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.renderers.chat import Renderer
from tests.support.models import END, EOS, TEMPLATE, load_model
from tests.support.worlds import ROOT


@pytest.fixture
def source(model_folder, tmp_path):
    return shutil.copytree(model_folder("llama3"), tmp_path / "source")


def export_as_a_run_does(source, target):
    spec = ModelSpec.read(source)
    reader = WeightReader(spec)
    stop_ids = Renderer(spec).stop_ids
    tensors = ((name, reader.read(name)) for name in spec.tensor_shapes())
    export(target, tensors, lambda draft, tensors: write_model(draft, spec, stop_ids, tensors))


@pytest.mark.parametrize("generation_config", [None, {"eos_token_id": EOS, "top_k": 7}])
def test_a_base_models_export_stops_at_the_end_of_turn(source, tmp_path, generation_config):
    file = source / "generation_config.json"
    file.unlink()
    if generation_config:
        file.write_text(json.dumps(generation_config))
    export_as_a_run_does(source, tmp_path / "hf")

    def answer(folder):
        prompt = torch.tensor([[5, 6]])
        bias = {(END,): 100.0}
        return load_model(folder).generate(prompt, max_new_tokens=3, sequence_bias=bias)[0, 2:]

    assert answer(source).tolist() == [END] * 3
    assert answer(tmp_path / "hf").tolist() == [END]
    written = json.loads((tmp_path / "hf" / "generation_config.json").read_text())
    assert written["eos_token_id"] == [EOS, END]
    assert written.get("top_k") == (7 if generation_config else None)


def test_the_tokenizer_is_the_sources_also_over_an_earlier_export(source, tmp_path):
    target = tmp_path / "hf"
    export_as_a_run_does(source, target)
    (target / "notes.txt").write_text("mine")
    # As transformers 4 writes a tokenizer, with another template.
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    settings["chat_template"] = TEMPLATE.replace(": ", "= ")
    (source / "chat_template.jinja").unlink()
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (source / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    export_as_a_run_does(source, target)

    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        assert (target / name).read_bytes() == (source / name).read_bytes()
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    assert tokenizer.chat_template == settings["chat_template"]
    assert (target / "notes.txt").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_released_checkpoints_tokenizer_is_spelt_for_transformers_4_too(tmp_path):
    export_command.run(ROOT / "tests" / "fixtures" / "format_2" / "step_1", tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in settings  # which transformers 4 takes for a dict
    assert "<end>" in transformers.AutoTokenizer.from_pretrained(tmp_path).all_special_tokens
    assert END in load_model(tmp_path).generation_config.eos_token_id


@pytest.mark.parametrize(
    ("name", "published", "options"),
    [
        ("qwen3_vl", {}, VisionConfig(min_pixels=900)),
        ("qwen2_5_vl", {"min_pixels": 128, "max_pixels": 1600}, VisionConfig(max_pixels=200)),
        ("idefics3", {}, VisionConfig(split=False)),
    ],
)
def test_the_export_scales_images_as_the_run_did(model_folder, tmp_path, name, published, options):
    source = shutil.copytree(model_folder(f"{name}+tower"), tmp_path / "source")
    file = source / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | published))
    spec = ModelSpec.read(source).with_tower(options)
    write_description(tmp_path / "hf", spec, ())

    def patches(processor):
        image = torch.zeros(3, 24, 24, dtype=torch.uint8)
        return processor([image], return_tensors="pt")["pixel_values"].shape

    load = transformers.AutoImageProcessor.from_pretrained
    assert patches(load(tmp_path / "hf")) == patches(spec.tower.processor) != patches(load(source))
