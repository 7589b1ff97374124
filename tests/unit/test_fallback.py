"""How a model without a family's file is described, read and refused, without a trainer."""

import itertools
import json
import math
import random
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megarl import proof
from megarl.config import ActorConfig
from megarl.models import export, fit
from megarl.models.fallback.derived import DerivedFamily
from megarl.models.fallback.pieces import Piece
from megarl.models.files import find_model
from megarl.models.reader import WeightReader
from megarl.training.fallback import probes
from megarl.training.fallback.chunk import similar_lengths
from megarl.types import Episode, Group, Sequence
from megarl.utils.errors import UserError
from tests.support.fallback import small_config, write_random
from tests.support.models import edit_config, load_model


@pytest.fixture
def copy_of(model_folder, tmp_path):
    return lambda name: shutil.copytree(model_folder(name), tmp_path / name)


def exported(folder, target):
    """The model that transformers loads after megarl has read a folder and written it again."""
    spec = find_model(str(folder))
    reader = WeightReader(spec)
    tensors = ((name, reader.read(name)) for name in spec.tensor_shapes())
    export.write_model(target, spec, (), tensors, reader)
    return load_model(target)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_auto_takes_transformers_only_for_a_family_without_a_file(model_folder):
    assert find_model(str(model_folder("gpt2"))).implementation == "transformers"
    assert find_model(str(model_folder("llama"))).implementation == "megatron"
    with pytest.raises(UserError, match=r"model_type='gpt2' is not supported.*docs/families\.md"):
        find_model(str(model_folder("gpt2")), implementation="megatron")


def test_a_setting_that_a_family_refuses_can_run_on_transformers(copy_of):
    folder = copy_of("llama")
    edit_config(folder, hidden_act="gelu")
    with pytest.raises(UserError, match=r"hidden_act='gelu'.*model\.implementation=transformers"):
        find_model(str(folder))
    assert WeightReader(find_model(str(folder), implementation="transformers")).paths


@pytest.mark.parametrize("model_type", ["gpt2", "unheard"])
def test_no_code_from_the_models_folder_runs(copy_of, model_type):
    folder = copy_of("gpt2")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, model_type=model_type, auto_map=code)
    if model_type == "gpt2":
        assert find_model(str(folder)).layers == 2
    else:
        with pytest.raises(UserError, match="runs no code from a model's folder"):
            find_model(str(folder))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "key", ["tensor_parallel", "pipeline_parallel", "context_parallel", "expert_parallel"]
)
def test_model_parallelism_is_refused_by_name(model_folder, key):
    with pytest.raises(UserError, match=rf"actor\.{key}=2 needs Megatron's.*docs/families\.md"):
        fit.check_layout(find_model(str(model_folder("olmoe"))), ActorConfig(**{key: 2}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 3}, "lack the tensor transformer.h.2."),
        ({"n_layer": 1}, "no place for the tensor transformer.h.1."),
        ({"n_layer": 0}, "megarl cannot describe the model"),
        ({"n_inner": 64}, "has shape (128, 96); config.json says (128, 64)"),
        ({"model_type": "t5"}, "no decoder-only language model for model_type='t5'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config='gptq'"),
    ],
)
def test_files_that_do_not_fit_their_config_are_refused(copy_of, changes, message):
    folder = copy_of("gpt2")
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=re.escape(message)):
        WeightReader(find_model(str(folder)))


def test_only_a_model_with_untrained_tensors_needs_its_base_for_an_export(model_folder):
    for name, needs_base in (
        ("gpt2", False),
        ("gpt_neox", False),
        ("llama", False),
        ("gemma3", True),
    ):
        spec = find_model(str(model_folder(name)))
        assert spec.family.may_carry(spec.hf_config) == needs_base, name


def test_lora_adapts_the_blocks_that_have_the_name_of_the_experts_block():
    config = small_config("nemotron_h", layers_block_type=["mamba", "attention", "moe"])
    layers = {int(name.split(".")[2]) for name in DerivedFamily(config).adapted}
    assert layers == {0, 1}


def test_the_proof_takes_the_new_tokens_of_a_carried_episode():
    def episode(cache_version):
        sequence = Sequence([5, 6, 7], [0, 1, 1], versions=[-1, 3, 4])
        return Episode([sequence], cache_version=cache_version)

    (fresh,) = proof._fresh_sequences([Group(0, [episode(4), episode(3)])], version=4)
    assert fresh.loss_mask == [0, 0, 1]


def test_files_as_gpt2_was_published(copy_of, tmp_path):
    """They have no prefix, and hold each layer's causal mask."""
    folder = copy_of("gpt2")
    file = folder / "model.safetensors"
    tensors = {name.removeprefix("transformer."): value for name, value in load_file(file).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, file)
    assert_same_weights(exported(folder, tmp_path / "hf"), load_model(folder))


def test_files_with_the_experts_stacked_as_in_memory(model_folder, tmp_path):
    model = load_model(model_folder("ernie4_5_moe"))
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "stacked/model.safetensors"))
    assert_same_weights(exported(tmp_path / "stacked", tmp_path / "hf"), model)


def test_a_model_with_a_tower_trains_its_text_and_exports_both(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, num_attention_heads=2),
        text_config=small_config("cohere", tie_word_embeddings=False),
    )
    folder = write_random(tmp_path / "model", transformers.LlavaForConditionalGeneration(config))
    assert not any("vision" in name for name in find_model(str(folder)).tensor_shapes())
    assert_same_weights(exported(folder, tmp_path / "hf"), load_model(folder))
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["model_type"] == "llava"


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (3, 2, 4), (2, 1, 3, 2)])
def test_any_slices_of_the_optimizer_fill_a_tensor_exactly_once(shape):
    rng = random.Random(0)
    parameter = torch.arange(1.0, math.prod(shape) + 9)
    piece = Piece("parameter", 5, shape, is_transposed=len(shape) == 2)
    expected = torch.atleast_1d(piece.view(parameter))
    for _ in range(30):
        cuts = [0, *sorted(rng.choices(range(len(parameter)), k=3)), len(parameter)]
        filled = torch.zeros_like(expected)
        for first, stop in itertools.pairwise(cuts):
            for offset, box in piece.boxes(parameter[first:stop], first):
                filled[tuple(slice(o, o + n) for o, n in zip(offset, box.shape, strict=True))] += (
                    box
                )
        assert torch.equal(filled, expected)


def test_batches_have_every_sequence_and_little_padding():
    rng = random.Random(0)
    lengths = [int(rng.expovariate(1 / 300)) + 1 for _ in range(60)]
    batches = similar_lengths(lengths)
    assert sorted(index for batch in batches for index in batch) == list(range(60))
    padded = sum(len(batch) * max(lengths[index] for index in batch) for batch in batches)
    assert len(batches) < 12 and padded < 1.2 * sum(lengths)


def small_model(model_type, **settings):
    return transformers.AutoModelForCausalLM.from_config(
        small_config(model_type, **settings)
    ).eval()


def test_the_logits_scale_and_cap_are_measured_and_not_read_from_the_config():
    def change(_model, _inputs, output):
        output.logits = 3 * torch.tanh(output.logits / 12)

    model = small_model("gpt2")
    model.register_forward_hook(change)
    assert probes.examine(model, []) == pytest.approx((0.25, 12, 101))


def ban_a_token(model):
    def change(_model, _inputs, output):
        output.logits[..., 7] = -1e9

    model.register_forward_hook(change)


def mix_sequences(model):
    model.transformer.ln_f.register_forward_hook(lambda _, __, out: out + 1e-6 * out.mean(0))


def read_a_weight(model):
    weight = model.transformer.h[0].attn.c_proj.weight
    model.transformer.ln_f.register_forward_hook(lambda _, __, out: out @ weight)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (ban_a_token, "it does more to its logits"),
        (mix_sequences, "the sequences of a batch see each other"),
        (read_a_weight, "uses a linear layer's weight outside that layer"),
    ],
)
def test_a_model_that_the_trainer_would_get_wrong_is_refused(spoil, message):
    model = small_model("gpt2")
    spoil(model)
    with pytest.raises(UserError, match=message):
        probes.examine(model, [model.transformer.h[0].attn.c_proj])


def test_an_encoder_is_refused():
    with pytest.raises(UserError, match="its tokens see later tokens"):
        probes.examine(small_model("bert"), [])
