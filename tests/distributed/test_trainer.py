"""Megatron at each layout, against plain transformers and autograd."""

import functools
import json
import math

import pytest
import torch
import transformers

from megarl.config.algorithms import AGGREGATIONS
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import MAIN, TOLERANCE, assert_gradients, at
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.models import (
    END,
    EOS,
    FAMILY_MODELS,
    MODELS,
    TEMPLATE,
    VOCAB,
    load_model,
    write_model,
)

SAMPLES = random_samples()


@functools.cache
def plain_gradients(folder, temperature):
    model = load_model(folder)
    return oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, temperature))


@pytest.mark.parametrize(
    "name", [name for name in MODELS if "num_experts_per_tok" not in MODELS[name]]
)
@at(*MAIN)
def test_log_probs_equal_transformers(run, model_folder, name, record_property):
    results = run(cases.log_probs, model_folder(name), SAMPLES, ["rollout.temperature=0.6"])
    found = {key: values for result in results for key, values in result.items()}
    model, errors = load_model(model_folder(name)), []
    for sample in SAMPLES:
        expected, _ = oracle.log_probs(model, sample["tokens"], sample["versions"], 0.6)
        errors.append((found[sample["group"], sample["sample"]] - expected).abs().max().item())
    assert all(error < TOLERANCE for error in errors)
    record_property("log_prob_error", max(errors))


@pytest.mark.parametrize("budget", [1, 48, 4096])
@pytest.mark.parametrize("name", FAMILY_MODELS)
@at(*MAIN)
def test_gradients_equal_autograd(run, model_folder, name, budget, record_property):
    overrides = [f"actor.max_tokens_per_microbatch={budget}", "rollout.temperature=0.7"]
    results = run(cases.gradients, model_folder(name), SAMPLES, overrides)
    assert_gradients(results, plain_gradients(model_folder(name), 0.7), record_property)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@at("one", "TP2xDP2", "PP2xDP2", "TP4")
def test_every_term_and_aggregation(run, model_folder, tmp_path, aggregation, record_property):
    """With another model as old policy and as reference, so that all the clips take hold."""
    folder, other = model_folder("qwen3"), write_model(tmp_path, **MODELS["qwen3"], seed=1)
    overrides = [
        f"algorithm.aggregation={aggregation}",
        "algorithm.entropy_coef=0.3",
        "algorithm.kl_coef=0.2",
        "algorithm.clip_high=0.28",
        "algorithm.correction=token",
        "actor.max_tokens_per_microbatch=60",
        "rollout.temperature=0.8",
    ]
    results = run(cases.gradients, folder, SAMPLES, overrides, old=other, reference=other)
    model, frozen = load_model(folder), load_model(other)
    loss = oracle.grpo_loss(
        model,
        SAMPLES,
        0.8,
        aggregation,
        cases.RESPONSE_LIMIT,
        entropy_coef=0.3,
        old_model=frozen,
        reference=frozen,
        kl_coef=0.2,
        importance_cap=2.0,
        clip=(0.2, 0.28, 3.0),
    )
    assert_gradients(results, oracle.gradients(model, loss), record_property)
    assert 0.1 < results[0][1]["actor/pg_clipfrac"] < 0.9


@at("DP2", "TP2xDP2", "PP2xDP2")
def test_one_sample_leaves_other_ranks_with_filler(run, model_folder, record_property):
    folder, samples = model_folder("llama"), SAMPLES[2:3]
    results = run(cases.gradients, folder, samples)
    model = load_model(folder)
    expected = oracle.gradients(model, oracle.grpo_loss(model, samples, 1.0))
    assert_gradients(results, expected, record_property)
    _, entropy = oracle.log_probs(model, samples[0]["tokens"], samples[0]["versions"], 1.0)
    assert results[0][1]["actor/entropy"] == pytest.approx(entropy.mean().item(), rel=1e-5)


@at("PP3", "TP2xPP2")
def test_each_stage_gets_only_the_fields_that_it_reads(run, layout, model_folder):
    size, _, stages = layout
    for rank, (_, _, fields) in enumerate(run(cases.gradients, model_folder("llama"), SAMPLES)):
        stage = rank // (size // stages)
        last = ["advantages", "is_fresh", "loss_mask", "old_logprobs", "rollout_logprobs", "tokens"]
        assert fields == (last if stage == stages - 1 else ["tokens"] if stage == 0 else [])


@at("one", "DP2", "PP2", "PP3", "TP2xPP2", "PP2xDP2")
def test_three_clipped_adam_steps_on_a_tied_model(run, layout, model_folder):
    folder, overrides = model_folder("llama"), ["actor.grad_clip=0.5", "actor.weight_decay=0.3"]
    results = run(cases.train, folder, SAMPLES, 3, 1e-3, overrides)
    model = load_model(folder)
    optimizer = oracle.adamw(model, 1e-3, weight_decay=0.3)
    for _ in range(3):
        loss = oracle.grpo_loss(model, SAMPLES, 1.0)
        assert oracle.take_step(model, optimizer, loss, max_norm=0.5) > 0.5
    for before, after, _, _ in results:
        for name, parameter in model.named_parameters():
            # On average, since Adam blows up the rounding of a gradient that is nearly 0.
            change = (parameter - before[name]).abs().mean()
            assert (after[name] - parameter).abs().mean() < 5e-4 * change, name
    size, _, stages = layout
    assert torch.equal(results[0][2], results[size - size // stages][2])


@at("DP2", "TP2xPP2")
def test_bfloat16_masters_start_from_the_loaded_weights(run, model_folder):
    folder = model_folder("qwen3")
    before, after, _, metrics = run(cases.train, folder, SAMPLES, 1, 0.0, dtype=torch.bfloat16)[0]
    model = load_model(folder)
    for name, parameter in model.named_parameters():
        assert torch.equal(before[name], parameter.bfloat16())
        assert torch.equal(after[name], before[name])
    expected = oracle.norm(plain_gradients(folder, 1.0))
    assert metrics["actor/grad_norm"] == pytest.approx(expected, rel=0.05)


@at("PP2xDP2")
def test_a_non_finite_gradient_skips_the_update_on_all_ranks(run, model_folder):
    samples = [SAMPLES[0] | {"advantage": math.nan}, *SAMPLES[1:]]
    for before, after, _, metrics in run(cases.train, model_folder("llama"), samples, 1, 0.1):
        assert metrics["actor/skipped_updates"] == 1
        assert all(torch.equal(after[name], before[name]) for name in before)


@at("TP2xPP2")
def test_a_rank_reads_only_its_shard(run, model_folder):
    for read, held in run(cases.elements_read, model_folder("llama3")):
        assert 0.97 * held < read <= held  # the rest is the vocabulary's padding


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@at("one", "TP2xPP2", "TP4")
def test_the_export_is_the_same_model(run, model_folder, tmp_path, name):
    run(cases.export, model_folder(name), tmp_path / "hf")
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    assert exported.lm_head.weight.shape[0] == VOCAB
    tokens = torch.tensor([SAMPLES[3]["tokens"]])
    assert torch.equal(exported(tokens).logits, load_model(model_folder(name))(tokens).logits)
    generation = json.loads((tmp_path / "hf" / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [EOS, END]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == TEMPLATE
