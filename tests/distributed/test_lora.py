"""LoRA in the trainer and the engine in bfloat16, against PEFT in float32."""

import random

import pytest
import torch

import megarl
from megarl.models import adapters
from megarl.training.engine import TrainEngine
from megarl.training.inspection import whole_gradients
from megarl.training.lora import add_update
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import at
from tests.support import oracle
from tests.support.adapters import base_and_adapted, share_of_effect, starting_from
from tests.support.batches import random_samples, sequence_of
from tests.support.models import VOCAB
from tests.support.runs import forget_parallel_state

SAMPLES = random_samples()
SMALL = 2e-4  # an adapter of which rounding to the nearest value would lose about half
NOISE = 0.25  # so narrow a model has too few weights for their rounding errors to cancel


def build(world, folder, layout, adapter):
    mesh, config = cases.mesh_and_config(world, layout, ["actor.grad_clip=0"])
    engine = TrainEngine(mesh, starting_from(folder, adapter), config.actor, torch.bfloat16, 1.0)
    engine.algorithm = config.resolved_algorithm
    return engine


def trainers_log_probs(world, engine, samples):
    """Return the log-probs of all sampled tokens, on rank 0."""
    sequences = [sequence_of(sample) for sample in samples if world.rank == 0]
    rows = cases.trainable(engine).logprobs(sequences)
    masks = [torch.tensor(sequence.loss_mask).bool() for sequence in sequences]
    return torch.cat([torch.empty(0), *(row[mask] for row, mask in zip(rows, masks, strict=True))])


@torch.no_grad()
def plain_log_probs(model, samples):
    return torch.cat([oracle.log_probs(model, s["tokens"], s["versions"], 1.0)[0] for s in samples])


def one_step(world, folder, layout, adapter):
    engine = build(world, folder, layout, adapter)
    log_probs = trainers_log_probs(world, engine, SAMPLES)
    cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), 0.0)
    return log_probs, whole_gradients(engine), cases.weights_of(engine)


def results_of(model):
    gradients = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    return plain_log_probs(model, SAMPLES), gradients


def errors(found, exact):
    """Return the log-probs' mean error, and the largest relative error of a matrix's gradient."""
    gap = (found[0] - exact[0]).abs().mean()
    relative = [(found[1][name] - value).norm() / value.norm() for name, value in exact[1].items()]
    return torch.stack([gap, max(relative)])


@at("one", "TP2xPP2")
def test_lora_in_bfloat16_is_as_exact_as_peft(run, model_folder, tmp_path, record_property):
    folder = model_folder("qwen2")
    _, adapted = base_and_adapted(folder, tmp_path, 0.05)
    log_probs, gradients, weights = run(one_step, folder, tmp_path)[0]
    exact = results_of(adapted)
    ours = errors((log_probs, gradients), exact)
    for parameter in adapted.parameters():
        parameter.data = parameter.data.bfloat16()
    pefts = errors(results_of(adapted), exact)
    record_property("bfloat16_lora_errors", (ours.tolist(), pefts.tolist()))
    assert (ours < 1.5 * pefts).all()
    # The merge is the same at every layout, and without a trainer.
    alone = dict(adapters.starting_policy(starting_from(folder, tmp_path), torch.bfloat16))
    torch.testing.assert_close(weights, alone, atol=0, rtol=0)


def test_adding_an_update_loses_none_of_it_and_invents_none():
    output = torch.randn(2000, 500, generator=torch.Generator().manual_seed(0)).bfloat16()
    dither = torch.linspace(-0.498, 0.498, 500).bfloat16()
    assert torch.equal(add_update(output, torch.zeros_like(output), dither), output)
    update = torch.full_like(output, 2e-4)
    change = add_update(output, update, dither).float() - output.float()
    assert change.mean().item() == pytest.approx(2e-4, rel=0.05)


def effect_in_the_trainer(world, folder, layout, adapter, samples):
    adapted = trainers_log_probs(world, build(world, folder, layout, adapter), samples)
    base, _ = cases.build(world, folder, layout, dtype=torch.bfloat16)
    return adapted - trainers_log_probs(world, base, samples)


@at("TP2")
def test_the_trainer_shows_a_small_adapter(run, model_folder, tmp_path, record_property):
    folder = model_folder("llama3")
    models = base_and_adapted(folder, tmp_path, SMALL)
    rng = random.Random(0)
    shared = {"sample": 0, "versions": [-1] + [0] * 149, "logprobs": [0.0] * 150}
    samples = [shared | {"group": n, "tokens": rng.choices(range(VOCAB), k=150)} for n in range(50)]
    effect = run(effect_in_the_trainer, folder, tmp_path, samples)[0]
    base, adapted = (plain_log_probs(model, samples) for model in models)
    share = share_of_effect(base + effect, base, adapted)
    record_property("trainer_share", float(share))
    assert share == pytest.approx(1, abs=NOISE)


def sampled_by_the_engine(world, keys):
    forget_parallel_state()
    with megarl.Policy(megarl.load_config(None, keys)) as policy:
        groups = policy.generate([f"ab {number}" for number in range(8)], n=16)
        return [vars(episode.sequences[0]) for group in groups for episode in group.episodes]


def test_the_engine_shows_a_small_adapter(ranks, model_folder, tmp_path, record_property):
    folder = model_folder("llama3")
    models = base_and_adapted(folder, tmp_path, SMALL)
    keys = [f"model.path={folder}", f"model.lora.adapter={tmp_path}", "model.dtype=bfloat16"]
    (samples,) = ranks(1).run(sampled_by_the_engine, [*keys, "rollout.max_response_length=100"])
    found = torch.cat([oracle.sampled_values(sample, "logprobs") for sample in samples])
    share = share_of_effect(found, *(plain_log_probs(model, samples) for model in models))
    record_property("engine_share", float(share))
    assert share == pytest.approx(1, abs=NOISE)
