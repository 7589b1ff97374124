"""`model.implementation=transformers` in the trainer, against autograd and Megatron's layers."""

import peft
import pytest
import torch

from megarl.config import ActorConfig
from megarl.models.adapter_export import write_adapter
from megarl.training import state
from megarl.training.engine import TrainEngine
from megarl.training.inspection import whole_gradients
from tests.distributed import trainer_cases as cases
from tests.support import oracle
from tests.support.batches import branching, random_samples, sequence_of
from tests.support.fallback import OTHERS, SETTINGS, each, plain_gradients, worst_error
from tests.support.models import load_model

slow = pytest.mark.slow
# The longest pass the sliding windows. Some share a prefix, which must not be shared here.
SAMPLES = branching(random_samples(((1, 7, 30), (2,), (5, 90)), prompts=(11, 1, 20)))
ON_TRANSFORMERS = "model.implementation=transformers"
DP = (1, 1)


def assert_gradients(results, expected, record_property, tolerance=1e-4):
    error = max(worst_error(gradients, expected) for gradients, *_ in results)
    record_property("error", error)
    assert error < tolerance


@pytest.mark.parametrize(
    "name", each([*SETTINGS, *OTHERS], "gpt2", "phi", "cohere", "gemma2", "granitemoe", "lfm2")
)
def test_gradients_at_dp2(ranks, model_folder, name, record_property):
    """With recomputation, several micro-batches, an offload, a temperature and the entropy."""
    folder = model_folder(name)
    model = load_model(folder)
    expected = plain_gradients(model, oracle.grpo_loss(model, SAMPLES, 0.7, entropy_coef=0.1))
    keys = ["rollout.temperature=0.7", "algorithm.entropy_coef=0.1"]
    results = ranks(2).run(cases.gradients_with_shortcuts, folder, DP, SAMPLES, keys)
    assert_gradients(results, expected, record_property)


@pytest.mark.parametrize("name", ["phi", "gemma2"])
def test_top_k_and_top_p_follow_the_models_own_logits(ranks, model_folder, name, record_property):
    model = load_model(model_folder(name))
    expected = plain_gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0, top=(20, 0.8)))
    keys = ["rollout.top_k=20", "rollout.top_p=0.8"]
    results = ranks(1).run(cases.gradients, model_folder(name), DP, SAMPLES, keys)
    assert_gradients(results, expected, record_property)


@pytest.mark.parametrize("grouped", each(["true", "false"], "false"))
def test_a_rank_without_sequences_and_experts_without_tokens(
    ranks, model_folder, grouped, record_property
):
    folder = model_folder("olmoe")
    model = load_model(folder)
    samples = [sample for sample in SAMPLES if sample["group"] == 1]
    expected = plain_gradients(model, oracle.grpo_loss(model, samples, 1.0))
    assert any(not gradient.any() for gradient in expected.values())
    keys = [f"actor.grouped_gemm={grouped}"]
    results = ranks(2).run(cases.gradients_with_shortcuts, folder, DP, samples, keys)
    assert_gradients(results, expected, record_property)


@pytest.mark.parametrize("name", each(["gpt2", "falcon_h1"], "gpt2"))
def test_in_bfloat16(ranks, model_folder, name, record_property):
    folder = model_folder(name)
    model = load_model(folder)
    expected = plain_gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    results = ranks(2).run(cases.gradients_with_shortcuts, folder, DP, SAMPLES, (), torch.bfloat16)
    assert_gradients(results, expected, record_property, tolerance=0.15)


def lora_step(world, folder, target):
    """Trains adapters, writes them, and returns the next gradients and the merged weights."""
    engine, _ = cases.build(world, folder, DP, ["model.lora.rank=4", "actor.grad_clip=0"])
    cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), lr=1e-2)
    write_adapter(target, engine.spec, str(folder), engine.unmerged_weights())
    cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), lr=0.0)
    return whole_gradients(engine), cases.weights_of(engine)


@pytest.mark.parametrize("name", each([*SETTINGS, "nemotron_h", "jamba"], "gpt2"))
def test_lora_is_pefts(ranks, model_folder, tmp_path, name):
    folder = model_folder(name)
    ((gradients, merged),) = ranks(1).run(lora_step, folder, tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(
        load_model(folder), tmp_path / "adapter", is_trainable=True
    )
    expected = plain_gradients(model.eval(), oracle.grpo_loss(model, SAMPLES, 1.0))
    spec = cases.find_model(str(folder))
    found = {spec.family.in_memory(name): gradient for name, gradient in gradients.items()}
    assert all(gradient.any() for gradient in found.values())
    assert worst_error(found, {name: expected[name] for name in found}) < 1e-4

    in_peft = model.merge_and_unload().state_dict()
    for name, tensor in merged.items():
        piece = spec.family.pieces[name]
        torch.testing.assert_close(tensor, piece.view(in_peft[piece.parameter]))


def critic_step(world, folder):
    """Returns the value head after one update, and then the values and the next gradients."""
    actor, _ = cases.build(world, folder, DP)
    settings = ActorConfig(grad_clip=0, weight_decay=0)
    engine = TrainEngine(actor.mesh, actor.spec.with_value_head(), settings, torch.float32, 1.0)
    critic = cases.trainable(engine)
    for lr in (1e-2, 0.0):
        critic.forward_backward(map(sequence_of, SAMPLES), lambda values, _: (values - 1) ** 2)
        critic.optim_step(lr)
    return whole_gradients(engine), cases.weights_of(engine)["score.weight"]


@pytest.mark.parametrize("name", ["gpt2", "phi"])  # with a tied head, and with one of its own
def test_a_critic(ranks, model_folder, name, record_property):
    ((gradients, head),) = ranks(1).run(critic_step, model_folder(name))
    body = load_model(model_folder(name))  # the first update, from a head of zeros, left it alone
    body.score = torch.nn.Linear(128, 1, bias=False)
    body.score.weight.data = head
    errors = []
    for sample in SAMPLES:
        hidden = body.base_model(torch.tensor([sample["tokens"]])).last_hidden_state[0, :-1]
        errors.append(body.score(hidden)[torch.tensor(sample["versions"][1:]) >= 0] - 1)
    expected = plain_gradients(body, torch.cat(errors).square().mean())
    assert_gradients([(gradients,)], expected, record_property)


def steps_around_a_checkpoint(world, folder, layout, keys, checkpoint, resumes):
    """Returns the gradients of a second update, and the weights after it."""
    engine, _ = cases.build(world, folder, layout, [*keys, "actor.grad_clip=0"])
    if resumes:
        engine.optimizer.steps = 1
        state.load(engine, checkpoint)
    else:
        cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), lr=1e-3)
        state.save([engine], checkpoint)
    before = {name: weight.clone() for name, weight in engine.unmerged_weights()}
    cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), lr=1e-3)
    update = {name: weight - before[name] for name, weight in engine.unmerged_weights()}
    return whole_gradients(engine), update


BOTH = ["mixtral", "deepseek_v3", "qwen3_5_moe", "gemma3", "phi3", "granite", "olmo2", "qwen2"]
BOTH += ["qwen3_next", "glm4_moe_lite", "kimi_k2", "gemma4_text"]


@pytest.mark.parametrize("saver", ["megatron", "transformers"])
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        pytest.param("llama", 0, marks=slow),
        ("gpt_oss", 0),
        pytest.param("qwen3_moe", 4, marks=slow),
        *(pytest.param(n, 0, marks=slow) for n in BOTH),
    ],
)
def test_each_implementation_goes_on_from_the_others_checkpoint(
    ranks, model_folder, tmp_path, name, lora, saver, record_property
):
    """Megatron's layers run at TP2, and transformers' at DP2."""
    runs = {"megatron": ((2, 1), []), "transformers": (DP, [ON_TRANSFORMERS])}
    results = []
    for implementation in sorted(runs, key=saver.__ne__):
        layout, keys = runs[implementation]
        arguments = (model_folder(name), layout, [*keys, f"model.lora.rank={lora}"], tmp_path)
        results.append(ranks(2).run(steps_around_a_checkpoint, *arguments, bool(results))[0])
    (gradients, update), (resumed_gradients, resumed_update) = results
    assert_gradients([(resumed_gradients,)], gradients, record_property)
    for key, gradient in gradients.items():
        change = update[key]  # which Adam's moments decide
        if gradient.abs().max() > 1e-6:
            assert (resumed_update[key] - change).abs().mean() <= 0.02 * change.abs().mean(), key
