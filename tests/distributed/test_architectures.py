"""Each family that differs from Llama, against plain transformers and autograd."""

import peft
import pytest
import torch

from megarl.models.adapter_export import write_adapter
from megarl.models.export import write_model
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.training.inspection import whole_gradients
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import TOLERANCE, assert_gradients, at
from tests.support import oracle
from tests.support.batches import branching, random_samples, sequence_of
from tests.support.families import FAMILIES, TOWERS, WITH_EXPERTS
from tests.support.models import load_model

# Prompts and responses that end before, at and after a chunk of the delta rule.
SAMPLES = branching(random_samples(((1, 2, 70, 30), (64, 7), (5, 130)), prompts=(11, 1, 67)))
TEMPERATURE = "rollout.temperature=0.7"
EP2, CP2 = "actor.expert_parallel=2", "actor.context_parallel=2"
RECOMPUTE = "actor.recompute=true"
slow = pytest.mark.slow
# These only repeat what the default cases of DeepSeek-V3 and Qwen3.5 show of the trainer.
REPEATS = {"kimi_k2-TP2xPP2", "kimi_k2-EP2", "glm4_moe_lite-TP2xPP2", "glm4_moe_lite-EP2"}
REPEATS |= {"qwen3_next-EP2"}


def case(layout, name, keys, label):
    id = f"{name}-{label}"
    return pytest.param(layout, name, keys, id=id, marks=slow if id in REPEATS else ())


CASES = [
    *(case((4, 2, 2), name, [], "TP2xPP2") for name in FAMILIES),
    *(case((2, 1, 1), name, [EP2, RECOMPUTE], "EP2") for name in WITH_EXPERTS),
    *(
        pytest.param((2, 1, 1), name, [CP2], id=f"{name}-CP2")
        for name in ("deepseek_v3", "gpt_oss", "olmo2")
    ),
    pytest.param((4, 2, 2), "gemma4", [RECOMPUTE], id="gemma4-TP2xPP2-recompute"),
    pytest.param((4, 1, 4), "gemma4_text", [RECOMPUTE], id="gemma4_text-PP4", marks=slow),
    pytest.param((4, 2, 1), "qwen3_next", [CP2], id="qwen3_next-TP2xCP2", marks=slow),
    pytest.param((4, 4, 1), "gemma4", [], id="gemma4-TP4", marks=slow),
    pytest.param(
        (4, 2, 1),
        "gemma4_text",
        [CP2, EP2, "actor.grouped_gemm=true"],
        id="gemma4_text-TP2xCP2",
        marks=slow,
    ),
    pytest.param((2, 1, 1), "qwen3_vl_moe+tower", [EP2], id="qwen3_vl_moe-on-text-EP2", marks=slow),
]


def gradients_by_name(model, loss, scratch):
    """Saved as if they were weights, so that transformers lays them out as in a model's files."""
    loss.backward()
    for parameter in model.parameters():
        is_idle = parameter.grad is None  # as a vision tower is on text
        parameter.data = torch.zeros_like(parameter) if is_idle else parameter.grad
    model.save_pretrained(scratch)
    reader = WeightReader(spec := ModelSpec.read(scratch))
    return {name: reader.read(name) for name in spec.tensor_shapes()}


@pytest.mark.parametrize(("layout", "name", "keys"), CASES)
def test_log_probs_and_gradients(run, model_folder, tmp_path, name, keys, record_property):
    folder, model, keys = model_folder(name), load_model(model_folder(name)), [*keys, TEMPERATURE]
    found = {k: v for each in run(cases.log_probs, folder, SAMPLES, keys) for k, v in each.items()}
    for sample in SAMPLES:
        expected, _ = oracle.log_probs(model, sample["tokens"], sample["versions"], 0.7)
        assert (found[sample["group"], sample["sample"]] - expected).abs().max() < TOLERANCE
    expected = gradients_by_name(model, oracle.grpo_loss(model, SAMPLES, 0.7), tmp_path)
    assert_gradients(run(cases.gradients, folder, SAMPLES, keys), expected, record_property)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        "deepseek_v3",
        "phi3",
        *(pytest.param(name, marks=slow) for name in ("qwen3_next", "gemma4", "gemma4_text")),
    ],
)
@at("TP2")
def test_an_adapter_is_the_merged_model_in_peft(run, model_folder, tmp_path, name):
    """Fused projections, undivided ones, and a tower's prefix."""
    found, _ = run(trained_adapter, model_folder(name), tmp_path)
    adapted = peft.PeftModel.from_pretrained(load_model(model_folder(name)), tmp_path / "adapter")
    models = adapted, load_model(tmp_path / "hf"), load_model(model_folder(name))
    sample = SAMPLES[2]
    *theirs, base = (
        oracle.log_probs(m, sample["tokens"], sample["versions"], 1.0)[0] for m in models
    )
    assert all((found - each).abs().max() < TOLERANCE for each in theirs)
    assert (found - base).abs().max() > 0.1


def trained_adapter(world, folder, layout, target):
    engine, _ = cases.build(world, folder, layout, ["model.lora.rank=4"])
    for _ in range(2):
        cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), 1e-2)
    spec, merged = ModelSpec.read(folder), cases.weights_of(engine).items()
    unmerged = [(name, tensor.clone()) for name, tensor in engine.unmerged_weights()]
    if world.rank == 0:
        write_model(target / "hf", spec, (), merged, WeightReader(spec))
        write_adapter(target / "adapter", engine.spec, str(folder), unmerged)
    (values,) = cases.trainable(engine).logprobs([sequence := sequence_of(SAMPLES[2])])
    return values[torch.tensor(sequence.loss_mask).bool()]


def replayed(world, folder, layout, routes, keys=(), dtype=torch.float32):
    keys = ["actor.routing_replay=true", "actor.grad_clip=0", *keys]
    engine, _ = cases.build(world, folder, layout, keys, dtype)
    engine.reads_routes = True
    own = [sequence_of(s, advantages=s["advantage"]) for s in SAMPLES if world.rank == 0]
    for sequence, chosen in zip(own, routes, strict=False):
        sequence.routes = chosen.numpy()
    metrics = cases.take_step(engine, cases.trainable(engine).shard(own), 0.0)
    return whole_gradients(engine), metrics, None


def random_routes_and_their_gradients(folder):
    """The routes also differ within a group's prompt, which therefore cannot be shared."""
    model = load_model(folder)
    generator = torch.manual_seed(0)
    routes = [
        torch.rand(len(s["tokens"]), 4, 4, generator=generator).argsort()[..., :2] for s in SAMPLES
    ]
    for number, layer in enumerate(model.model.layers):

        def follow(_, __, result, chosen=iter([each[:, number] for each in routes])):  # noqa: B008
            logits = result[0]
            experts = next(chosen)
            return logits, logits.gather(1, experts).softmax(-1), experts

        layer.mlp.gate.register_forward_hook(follow)
    return routes, oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))


@at("TP2xPP2")
def test_replay_follows_routes_that_the_router_would_not_choose(run, model_folder, record_property):
    routes, expected = random_routes_and_their_gradients(model_folder("qwen3_moe"))
    results = run(replayed, model_folder("qwen3_moe"), routes)
    assert_gradients(results, expected, record_property)
    assert results[0][1]["moe/router_disagreement"] > 0.5


@pytest.mark.parametrize("grouped", ["false", "true"])
@at("DP2")
def test_the_experts_gradients_in_bfloat16(run, model_folder, grouped, record_property):
    """With given routes, rounding cannot send a token elsewhere, so every element must be near."""
    routes, expected = random_routes_and_their_gradients(model_folder("qwen3_moe"))
    keys = [EP2, f"actor.grouped_gemm={grouped}"]
    results = run(replayed, model_folder("qwen3_moe"), routes, keys, torch.bfloat16)
    assert_gradients(results, expected, record_property, tolerance=0.08)


@pytest.mark.parametrize("name", [*FAMILIES, *TOWERS, "qwen3_vl_moe+tower"])
@at("TP2")
def test_the_export_is_the_model(run, model_folder, tmp_path, name):
    run(cases.export, model_folder(name), tmp_path / "hf")
    ours, theirs = load_model(tmp_path / "hf"), load_model(model_folder(name))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    tokens = torch.tensor([SAMPLES[2]["tokens"]])
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)
