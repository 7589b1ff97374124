"""A recurrent mixer that is added from outside the package, by this one file."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megarl.config import ActorConfig, RolloutConfig
from megarl.models import fit
from megarl.models.families import FAMILIES, LayerSpec, ParamMapping, ShardKind, register
from megarl.models.families.llama import Llama
from megarl.models.families.mappings import ATTENTION_OUTPUT, DENSE_MLP, NORMS
from megarl.models.mixers import RecurrentMixer
from megarl.models.spec import ModelSpec
from megarl.rollout.arguments import engine_arguments
from megarl.training.mixers.base import MixerModule
from megarl.utils.errors import UserError
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients, at
from tests.support import oracle
from tests.support.batches import branching, random_samples
from tests.support.models import load_model, write_model

SAMPLES = branching(random_samples(((1, 2, 40, 30), (24, 7)), prompts=(20, 1)))
RECURRENT_LAYERS = (0, 3)


class MovingAverageModule(MixerModule):
    """Each channel is a moving average of its inputs, and each token sets how fast it forgets."""

    def build(self):
        self.linear_in = self.column_parallel(self.spec.hidden, 2 * self.spec.kv_width)
        self.linear_proj = self.row_parallel(self.spec.kv_width)

    def forward(self, hidden, *, packed_seq_params, **_):
        gates, values = self.linear_in(hidden)[0].chunk(2, dim=-1)
        states = {len(values): torch.zeros_like(values[0])}  # the place that stands for "none"
        previous = packed_seq_params.layout.previous.tolist()
        for place, (gate, value) in enumerate(zip(gates.sigmoid(), values, strict=True)):
            states[place] = torch.lerp(value, states[previous[place]], gate)
        return self.linear_proj(torch.stack([states[place] for place in range(len(values))]))


class MovingAverage(RecurrentMixer):
    module = MovingAverageModule

    def state_size(self, spec):
        return spec.kv_width

    def split_sizes(self, spec):
        return (spec.kv_width,)


class Hybrid(Llama):
    """Reads a Llama's files, and takes some layers' key and value projections for the new mixer."""

    def layer(self, hf, index):
        if index not in RECURRENT_LAYERS:
            return super().layer(hf, index)
        sources = {f"self_attn.{x}_proj.weight": ("kv_width", "hidden") for x in "kv"}
        inputs = ParamMapping("self_attention.linear_in.weight", ShardKind.ROWS, sources)
        return LayerSpec((inputs, ATTENTION_OUTPUT, *DENSE_MLP, *NORMS), mixer=MovingAverage())

    def is_carried(self, hf, name):
        return name in [f"model.layers.{i}.self_attn.q_proj.weight" for i in RECURRENT_LAYERS]


def plain_moving_average(attention, hidden_states, **_):
    gates = attention.k_proj(hidden_states[0]).sigmoid()
    state = 0
    states = []
    for gate, value in zip(gates, attention.v_proj(hidden_states[0]), strict=True):
        state = gate * state + (1 - gate) * value
        states.append(state)
    return attention.o_proj(torch.stack(states))[None], None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("hybrid"), "llama", num_key_value_heads=4)


def gradients_of_the_hybrid(world, folder, layout):
    with mock.patch.dict(FAMILIES):
        register(Hybrid)
        return cases.gradients(world, folder, layout, SAMPLES)


@at("TP2xPP2")
def test_it_has_autograds_gradients_on_a_prefix_tree(run, folder, record_property):
    model = load_model(folder)
    for index in RECURRENT_LAYERS:
        attention = model.model.layers[index].self_attn
        attention.forward = functools.partial(plain_moving_average, attention)
        attention.q_proj.requires_grad_(False)
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    assert_gradients(run(gradients_of_the_hybrid, folder), expected, record_property)


def test_layouts_flops_and_the_engines_cache_follow_its_description(folder):
    llama = ModelSpec.read(folder)
    with mock.patch.dict(FAMILIES):
        register(Hybrid)
        hybrid = ModelSpec.read(folder)

    context_parallel = replace(ActorConfig(), context_parallel=2)
    fit.check_layout(llama, context_parallel)
    with pytest.raises(UserError, match="pass a state"):
        fit.check_layout(hybrid, context_parallel)
    assert hybrid.forward_flops(0, 100, 0) == llama.forward_flops(0, 100, 0) / 2

    of_llama = engine_arguments(llama, RolloutConfig(), torch.float32, 128, 1)
    of_hybrid = engine_arguments(hybrid, RolloutConfig(), torch.float32, 128, 1)
    assert of_llama["enable_prefix_caching"] and not of_hybrid["enable_prefix_caching"]
    assert 0.5 < of_hybrid["kv_cache_memory_bytes"] / of_llama["kv_cache_memory_bytes"] < 0.55
