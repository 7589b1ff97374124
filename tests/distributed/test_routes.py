"""How the engine's choice of experts reaches the pipeline stages."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megarl.distributed.mesh import Mesh, MeshCoordinate
from megarl.distributed.sharding import shard_sequences
from megarl.types import FIRST_STAGE, LAST_STAGE, RouteSpec, Sequence
from megarl.utils.errors import UserError
from tests.distributed.layouts import assert_gradients, at
from tests.distributed.test_architectures import (
    SAMPLES,
    random_routes_and_their_gradients,
    replayed,
)
from tests.support.models import VOCAB, load_model

ROUTED = (9, 4, None, 10)  # for sequences of 10 tokens: all but the last, some, none and all


def sent_routes(world, columns, rarest, layers=4):
    """What a stage gets and should get, and the bytes that reach it for the routes."""
    stage = (FIRST_STAGE, LAST_STAGE)[world.rank]
    mesh = Mesh(world, MeshCoordinate(0, stage == LAST_STAGE, (stage,), pipeline_rank=world.rank))
    generator = np.random.default_rng(0)
    routes = [generator.integers(255, size=(n or 0, layers, 2), dtype=np.int16) for n in ROUTED]
    routes[0][3] = rarest  # on one owner only
    sequences = [
        Sequence([5] * 10, [0] + [1] * 9, routes=chosen if len(chosen) else None)
        for chosen in routes
    ]
    own = sequences[world.rank :: 2]
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        batch = shard_sequences(mesh, own, VOCAB, 10, route_spec=RouteSpec(columns, 2))
    in_order = [routes[2 * info.index + info.owner_rank] for info in batch.shard]
    expected = [chosen[:, columns[world.rank]].tolist() for chosen in in_order]
    return [part.tolist() for part in batch.routes], expected, exchange.call_args.args[0].nbytes


@pytest.mark.parametrize(("rarest", "width"), [(255, 1), (256, 2), (-1, 2)])
def test_a_stage_gets_only_its_layers_and_as_bytes_if_they_fit(ranks, rarest, width):
    results = ranks(2).run(sent_routes, [[2], [0, 1, 3]], rarest)
    for layers, (found, expected, received) in zip((1, 3), results, strict=True):
        assert found == expected
        assert received == (9 + 4 + 10) * layers * 2 * width


def test_a_stage_without_experts_gets_nothing(ranks):
    (nothing, _, received), (found, expected, _) = ranks(2).run(sent_routes, [[], [0, 1, 2, 3]], 7)
    assert nothing == [] and received == 0 and found == expected


def refusal_of_other_layers(world):
    with pytest.raises(UserError) as error:
        sent_routes(world, [[0], [1]], 7, layers=3)
    return str(error.value)


def test_another_models_routes_are_refused(ranks):
    assert all("each of 2 layers" in text for text in ranks(2).run(refusal_of_other_layers))


@pytest.mark.parametrize("chunks", [1, 2])
@at("PP2")
def test_each_stage_replays_its_own_layers(run, model_folder, chunks, record_property):
    routes, expected = random_routes_and_their_gradients(model_folder("qwen3_moe"))
    keys = [f"actor.virtual_pipeline={chunks}"]
    results = run(replayed, model_folder("qwen3_moe"), routes, keys)
    assert_gradients(results, expected, record_property)


@at("PP2")
def test_a_dense_first_layer_shifts_no_routes(run, model_folder):
    """Given transformers' own choices, each of the trainer's routers agrees."""
    model = load_model(model_folder("deepseek_v3"))
    chosen = []
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    routes = []
    for sample in SAMPLES:
        model(torch.tensor([sample["tokens"]]))
        routes.append(torch.stack(chosen, dim=1))
        chosen.clear()
    keys = ["actor.virtual_pipeline=2"]
    for _, metrics, _ in run(replayed, model_folder("deepseek_v3"), routes, keys):
        assert metrics["moe/routed_tokens"] == 1 and metrics["moe/router_disagreement"] < 0.01
