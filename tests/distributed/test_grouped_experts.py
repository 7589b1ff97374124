"""A layer's experts as one parameter: gradients, idle experts and ranks, and checkpoints."""

import importlib
import shutil

import pytest
import torch

from megarl.training import state
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients
from tests.distributed.test_architectures import gradients_by_name
from tests.support import oracle
from tests.support.batches import branching, random_samples
from tests.support.models import load_model
from tests.support.worlds import Ranks

SAMPLES = branching(random_samples())
GROUPED, EP2 = "actor.grouped_gemm=true", "actor.expert_parallel=2"
ON_HOST = "actor.optimizer_offload=true"
LAYOUTS = {"EP1": ((1, 1, 1), []), "EP2": ((2, 1, 1), [EP2]), "TP2xEP2": ((2, 2, 1), [EP2])}


def with_router_biases(source, folder, idle_experts):
    """Copy a gpt-oss, with routers that never choose these experts of each layer."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = load_model(folder)
    with torch.no_grad():
        for layer, idle in zip(model.model.layers, idle_experts, strict=True):
            layer.mlp.router.bias[idle] = -50.0
    model.save_pretrained(folder)
    return folder


def gradients_of(folder, scratch):
    model = load_model(folder)
    return gradients_by_name(model, oracle.grpo_loss(model, SAMPLES, 1.0), scratch)


@pytest.fixture(scope="module")
def with_idle_experts(model_folder, tmp_path_factory):
    """A gpt-oss and its gradients. At EP2 one rank gets no token in layer 0, and the other in 1."""
    idle = [[2, 3], [0, 1], [1], []]
    folder = with_router_biases(model_folder("gpt_oss"), tmp_path_factory.mktemp("idle"), idle)
    return folder, gradients_of(folder, tmp_path_factory.mktemp("gradients"))


@pytest.mark.parametrize(("layout", "keys"), LAYOUTS.values(), ids=LAYOUTS)
def test_gradients_with_biases_and_idle_experts(run, with_idle_experts, keys, record_property):
    folder, expected = with_idle_experts
    assert not expected["model.layers.0.mlp.experts.3.down_proj.bias"].any()
    results = run(cases.gradients_with_shortcuts, folder, SAMPLES, [GROUPED, *keys])
    assert_gradients(results, expected, record_property)


@pytest.fixture(scope="module")
def gpus():
    world = Ranks(2, pretend_cuda=True)
    yield world
    world.close()


def gradients_and_kernels(world, *arguments):
    launches = importlib.import_module("tests.support.triton_interpreter").launches
    launches.clear()
    return cases.gradients(world, *arguments), set(launches)


@pytest.mark.slow
@pytest.mark.parametrize(("tp", "keys"), [(1, []), (1, [EP2]), (2, [EP2])], ids=LAYOUTS)
def test_the_same_through_the_triton_kernels(gpus, with_idle_experts, tp, keys, record_property):
    folder, expected = with_idle_experts
    for result, kernels in gpus.run(
        gradients_and_kernels, folder, (tp, 1), SAMPLES, [GROUPED, *keys]
    ):
        assert_gradients([result], expected, record_property)
        assert {"_sum_rows", "_add_gradients", "_clamped_swiglu_backward"} <= kernels


def test_gradients_with_biases_in_bfloat16(ranks, model_folder, tmp_path, record_property):
    """Two experts are always far ahead, so that rounding cannot send a token elsewhere."""
    folder = with_router_biases(model_folder("gpt_oss"), tmp_path / "model", [[0, 3]] * 4)
    expected = gradients_of(folder, tmp_path / "gradients")
    arguments = folder, (1, 1), SAMPLES, [GROUPED, EP2], torch.bfloat16
    results = ranks(2).run(cases.gradients_with_shortcuts, *arguments)
    # Rounding moves some values across the clamp. Ungrouped experts too are off by 0.14.
    assert_gradients(results, expected, record_property, tolerance=0.2)


def take_steps(world, folder, layout, keys, steps, source=None, target=None):
    """Return the weights after these steps, which may begin at a checkpoint and end in one."""
    keys = ["actor.weight_decay=10", "actor.adam_eps=1e-4", *keys]
    engine, _ = cases.build(world, folder, layout, keys)
    engine.optimizer.steps = steps.start
    if source:
        state.load(engine, source)
    for _ in steps:
        cases.take_step(engine, cases.batch_of(world, engine, SAMPLES[:3]), 1e-3)
    if target:
        target.mkdir(exist_ok=True)
        state.save([engine], target)
    return cases.weights_of(engine)


def test_checkpoints_pass_between_grouped_and_ungrouped_and_ep_sizes(ranks, model_folder, tmp_path):
    """Three ranks cut a stack of four experts within an expert. Weight decay spares the biases."""
    folder = model_folder("gpt_oss")
    relay = [(3, [GROUPED]), (2, [EP2]), (2, [EP2, GROUPED, ON_HOST]), (3, [GROUPED])]
    source = None
    for step, (size, keys) in enumerate(relay):
        target = tmp_path / str(step)
        steps = range(step, step + 1)
        found, *_ = ranks(size).run(take_steps, folder, (1, 1), keys, steps, source, target)
        source = target
    (expected,) = ranks(1).run(take_steps, folder, (1, 1), [], range(len(relay)))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
