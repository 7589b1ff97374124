"""Families that are defined outside the package, and settings that real models have."""

from dataclasses import replace
from typing import ClassVar
from unittest import mock

import pytest

from megarl.models.families import FAMILIES
from megarl.models.families.qwen3 import Qwen3
from megarl.models.families.qwen3_moe import Qwen3Moe
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients, at
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.families import write_family
from tests.support.models import END, MODELS, edit_config, load_model, write_model

SAMPLES = random_samples()


class Windowed(Qwen3):
    fixed_settings: ClassVar = {}

    def layer(self, hf, index):
        is_sliding = hf.layer_types[index] == "sliding_attention"
        return replace(super().layer(hf, index), window=hf.sliding_window if is_sliding else None)


class PartlyDense(Qwen3Moe):
    fixed_settings: ClassVar = {}

    def layer(self, hf, index):
        return Qwen3().layer(hf, index) if index in hf.mlp_only_layers else super().layer(hf, index)

    def sizes(self, hf):
        return super().sizes(hf) | {"dense_ffn": hf.intermediate_size}


def gradients_as(world, folder, layout, family):
    with mock.patch.dict(FAMILIES, {family.model_type: family()}):
        return cases.gradients(world, folder, layout, SAMPLES)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (Windowed, {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        (PartlyDense, {"mlp_only_layers": [0, 3]}),
    ],
)
@at("PP2")
def test_each_layer_follows_its_own_spec(run, tmp_path, family, settings, record_property):
    folder = write_model(tmp_path, **MODELS[family.model_type], **settings)
    model = load_model(folder)
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    assert_gradients(run(gradients_as, folder, family), expected, record_property)


@pytest.mark.parametrize("name", ["llama3-new", "qwen2", "qwen3"])
@at("TP2")
def test_a_pad_token_that_ends_a_turn(run, tmp_path, name, record_property):
    """transformers gives the pad token's embedding no gradient where that token is read."""
    folder = write_model(tmp_path, **MODELS[name], pad_token_id=END)
    samples = [
        sample | {"tokens": [END if i % 5 == 3 else t for i, t in enumerate(sample["tokens"])]}
        for sample in SAMPLES
    ]
    model = load_model(folder)
    expected = oracle.gradients(model, oracle.grpo_loss(model, samples, 1.0))
    assert_gradients(run(cases.gradients, folder, samples), expected, record_property)


def test_longrope_is_used_only_where_vllm_and_transformers_agree(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 5000.0,
        "original_max_position_embeddings": 64,
        "short_factor": [1.5] * 16,
        "long_factor": [4.0] * 16,
    }
    folder = write_family(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64
    )
    assert ModelSpec.read(folder).context == 64
    edit_config(folder, rope_parameters=rope | {"attention_factor": 1.3})
    with pytest.raises(UserError, match="short_mscale"):
        ModelSpec.read(folder)
    edit_config(folder, rope_parameters=rope | {"attention_factor": 1.3, "short_mscale": 1.3})
    assert ModelSpec.read(folder).context == 64
