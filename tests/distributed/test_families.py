"""A family that is defined outside the package, with layers that differ, against transformers."""

from dataclasses import replace
from typing import ClassVar
from unittest import mock

import pytest

from megarl.models.families import FAMILIES
from megarl.models.families.qwen3 import Qwen3
from megarl.models.families.qwen3_moe import Qwen3Moe
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients, at
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.models import MODELS, load_model, write_model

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
