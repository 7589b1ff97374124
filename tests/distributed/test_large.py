"""Experts, context parallel, interleaved stages and LoRA, against plain transformers and PEFT."""

from unittest import mock

import peft
import pytest
import torch

from megarl.models import adapters
from megarl.models.adapter_export import write_adapter
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import TOLERANCE, assert_gradients, at
from tests.distributed.test_shortcuts import memory_of_an_update
from tests.support import oracle
from tests.support.batches import branching, random_samples
from tests.support.models import MODELS, load_model, write_model

SAMPLES = branching(random_samples())
EP2, EP4, CP2 = "actor.expert_parallel=2", "actor.expert_parallel=4", "actor.context_parallel=2"
VIRTUAL, LORA = "actor.virtual_pipeline=2", ["model.lora.rank=4", "model.lora.alpha=6"]
GROUPED = "actor.grouped_gemm=true"
CASES = {  # ranks, TP and PP; the model; further keys
    "mistral": ((1, 1, 1), "mistral", []),
    "mixtral-EP2": ((2, 1, 1), "mixtral", [EP2]),
    "EP2": ((2, 1, 1), "qwen3_moe", [EP2]),
    "experts-TP2": ((2, 2, 1), "unnormalised", []),
    "grouped": ((1, 1, 1), "mixtral", [GROUPED]),
    "grouped-TP2": ((2, 2, 1), "unnormalised", [GROUPED]),
    "grouped-EP2": ((2, 1, 1), "qwen3_moe", [GROUPED, EP2]),
    "EP2xTP2": ((4, 2, 1), "qwen3_moe", [EP2]),
    "EP2xPP2-virtual": ((4, 1, 2), "mixtral", [EP2, VIRTUAL]),
    "EP4xCP2": ((4, 1, 1), "qwen3_moe", [EP4, CP2]),
    "CP2": ((2, 1, 1), "qwen2", [CP2]),
    "CP2xTP2": ((4, 2, 1), "qwen3", [CP2]),  # fewer key-value heads than ranks
    "CP2xPP2": ((4, 1, 2), "llama", [CP2]),
    "PP2-virtual": ((2, 1, 2), "llama", [VIRTUAL]),
    "PP2xTP2-virtual": ((4, 2, 2), "qwen2", [VIRTUAL]),
}


def assert_log_probs(results, model):
    found = {key: values for result in results for key, values in result.items()}
    for sample in SAMPLES:
        expected, _ = oracle.log_probs(model, sample["tokens"], sample["versions"], 1.0)
        assert (found[sample["group"], sample["sample"]] - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize(("layout", "name", "keys"), CASES.values(), ids=CASES)
def test_log_probs_and_gradients(run, model_folder, name, keys, record_property):
    folder, model = model_folder(name), load_model(model_folder(name))
    assert_log_probs(run(cases.log_probs, folder, SAMPLES, keys), model)
    loss = oracle.grpo_loss(model, SAMPLES, 1.0, "seq-mean-token-mean", entropy_coef=0.1)
    keys = [*keys, "algorithm.aggregation=seq-mean-token-mean", "algorithm.entropy_coef=0.1"]
    expected = oracle.gradients(model, loss)
    for case in (cases.gradients, cases.gradients_with_shortcuts):
        assert_gradients(run(case, folder, SAMPLES, keys), expected, record_property)


@pytest.mark.parametrize("count", [1, 3, 5])
@pytest.mark.parametrize(("layout", "layers"), [((2, 1, 2), 5), ((3, 1, 3), 7)])
def test_interleaving_takes_any_number_of_micro_batches(
    run, tmp_path, layers, count, record_property
):
    folder = write_model(tmp_path, **MODELS["llama"], num_hidden_layers=layers)
    model, samples = load_model(folder), SAMPLES[1 : 1 + count]
    results = run(cases.gradients, folder, samples, [VIRTUAL, "actor.max_tokens_per_microbatch=1"])
    expected = oracle.gradients(model, oracle.grpo_loss(model, samples, 1.0))
    assert_gradients(results, expected, record_property)


@pytest.mark.parametrize(
    ("layout", "keys"),
    [((2, 1, 1), [EP2, GROUPED]), ((4, 2, 1), [EP2, CP2, "actor.recompute=true"])],
)
def test_the_balancing_loss_and_the_load(run, model_folder, keys, record_property):
    """One sample, so that it is the micro-batch. The other ranks' filler must not count."""
    folder, samples = model_folder("qwen3_moe"), SAMPLES[3:4]
    results = run(cases.gradients, folder, samples, [*keys, "actor.moe_balance_coef=3"])
    model = load_model(folder)
    logits = model(
        torch.tensor([samples[0]["tokens"][:-1]]), output_router_logits=True
    ).router_logits
    probabilities = torch.stack(logits).softmax(-1)
    chosen = torch.nn.functional.one_hot(probabilities.topk(2).indices, 4).float()
    load = 4 * chosen.mean(dim=(1, 2))
    balance = (load * probabilities.mean(dim=1)).sum(-1).mean()
    expected = oracle.gradients(model, oracle.grpo_loss(model, samples, 1.0) + 3 * balance)
    assert_gradients(results, expected, record_property)
    assert results[0][1]["moe/expert_load_max"] == pytest.approx(load.amax(1).mean().item())


@at("DP2")
def test_context_parallel_halves_what_a_rank_keeps(ranks, run, model_folder):
    folder, samples = model_folder("qwen3"), random_samples(lengths=[[240]], prompts=[9])
    ((_, alone),) = ranks(1).run(memory_of_an_update, folder, (1, 1), samples)
    assert all(kept < 0.6 * alone for _, kept in run(memory_of_an_update, folder, samples, [CP2]))


def with_random_adapters(world, folder, layout, case, *arguments):
    """A new adapter has no effect, and half of it no gradient."""

    def drawn(name, shape, seed, _start):
        return initial(name.replace("lora_B", "b"), shape, seed) / 4

    initial = adapters.initial
    with mock.patch.object(adapters, "initial", drawn):
        return case(world, folder, layout, *arguments)


def write_and_merge(world, folder, layout, keys, target):
    engine, _ = cases.build(world, folder, layout, keys)
    tensors = list(engine.unmerged_weights())
    if world.rank == 0:
        write_adapter(target, engine.spec, str(folder), tensors)
    return cases.weights_of(engine)


@pytest.mark.parametrize(
    ("layout", "name", "keys"),
    [
        ((2, 2, 1), "qwen2", []),
        ((4, 4, 1), "qwen3", []),
        ((4, 2, 2), "llama", []),
        ((4, 1, 2), "qwen3", [VIRTUAL]),
        ((2, 1, 1), "qwen3_moe", [EP2, CP2]),
        ((1, 1, 1), "qwen3_moe", [GROUPED]),
    ],
)
def test_lora_equals_peft(run, model_folder, tmp_path, name, keys, record_property):
    folder, keys = model_folder(name), [*LORA, *keys]
    merged = run(with_random_adapters, folder, write_and_merge, keys, tmp_path / "adapter")[0]
    model = peft.PeftModel.from_pretrained(
        load_model(folder), tmp_path / "adapter", is_trainable=True
    )
    assert_log_probs(run(with_random_adapters, folder, cases.log_probs, SAMPLES, keys), model)
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    for case in (cases.gradients, cases.gradients_with_shortcuts):
        assert_gradients(
            run(with_random_adapters, folder, case, SAMPLES, keys), expected, record_property
        )
    plain = model.merge_and_unload()
    weights = {
        k: v.detach() for k, v in plain.named_parameters() if "self_attn" in k or not keys[2:]
    }
    assert oracle.worst_relative_error({k: merged[k] for k in weights}, weights) < 1e-6
