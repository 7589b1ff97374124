"""Context parallel through delta nets, against autograd and against a single rank."""

import json

import pytest
import torch

from megarl.config import ActorConfig
from megarl.models import fit
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError
from tests.distributed import test_kernels
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import TOLERANCE, assert_gradients
from tests.distributed.test_architectures import gradients_by_name
from tests.distributed.test_dry_run import BATCH
from tests.support import oracle
from tests.support.batches import branching, random_samples
from tests.support.families import write_family
from tests.support.models import load_model
from tests.support.peak_memory import foreseen_peaks, measured_peak
from tests.support.published import SHAPES
from tests.support.worlds import Ranks

# A tree with shared prefixes, whose segments cross the ranks' slices and the delta rule's chunks.
SAMPLES = branching(random_samples(((1, 70, 30), (9, 7)), prompts=(19, 40)))
CP2 = "actor.context_parallel=2"
RECOMPUTE = "actor.recompute=true"
SMALL_BATCHES = "actor.max_tokens_per_microbatch=24"
slow = pytest.mark.slow


def autograds(folder, scratch):
    model = load_model(folder)
    return gradients_by_name(model, oracle.grpo_loss(model, SAMPLES, 1.0), scratch)


def shared_tokens(world, folder, layout):
    engine, _ = cases.build(world, folder, layout, [CP2])
    packed, _ = engine._micro_batches(cases.batch_of(world, engine, SAMPLES))
    return sum(segment.length for row in packed for segment in row if segment.others)


@pytest.mark.parametrize("layout", [(2, 1, 1)])
def test_cp2_has_the_gradients_of_one_rank(ranks, run, model_folder, tmp_path, record_property):
    folder = model_folder("qwen3_5_text")
    assert min(run(shared_tokens, folder)) > 50
    results = run(cases.gradients, folder, SAMPLES, [CP2])
    ((alone, _, _),) = ranks(1).run(cases.gradients, folder, (1, 1), SAMPLES)
    assert_gradients(results, alone, record_property)
    assert_gradients(results, autograds(folder, tmp_path), record_property)


@pytest.mark.parametrize(
    ("layout", "name", "keys"),
    [
        # Each TP rank has one key head, which both of its CP ranks need.
        pytest.param(
            (4, 2, 1),
            "qwen3_5_moe_text",
            [CP2, RECOMPUTE, "actor.expert_parallel=2"],
            id="TP2-EP2",
            marks=slow,
        ),
        pytest.param((4, 1, 1), "qwen3_5_text", ["actor.context_parallel=4"], id="CP4", marks=slow),
        pytest.param((4, 1, 1), "qwen3_5_text", [CP2, SMALL_BATCHES], id="DP2", marks=slow),
        pytest.param(
            (4, 1, 2),
            "qwen3_5_moe_text",
            [CP2, SMALL_BATCHES, "actor.virtual_pipeline=2"],
            id="interleaved-PP2",
            marks=slow,
        ),
    ],
)
def test_gradients_at_other_layouts(run, model_folder, tmp_path, name, keys, record_property):
    results = run(cases.gradients, model_folder(name), SAMPLES, keys)
    assert_gradients(results, autograds(model_folder(name), tmp_path), record_property)


@slow
@pytest.mark.parametrize("layout", [(3, 1, 1)])
def test_ranks_that_do_not_divide_the_key_heads(run, tmp_path, record_property):
    """As in Qwen3.5-27B, whose 16 key heads serve 48 value heads."""
    sizes = {"num_attention_heads": 6, "linear_num_value_heads": 6, "linear_key_head_dim": 32}
    folder = write_family(tmp_path / "model", "qwen3_5_text", **sizes)
    results = run(cases.gradients, folder, SAMPLES, ["actor.context_parallel=3"])
    assert_gradients(results, autograds(folder, tmp_path / "gradients"), record_property)


@slow
@pytest.mark.parametrize("layout", [(2, 1, 1)])
def test_gradients_in_bfloat16(run, model_folder, tmp_path, record_property):
    folder = model_folder("qwen3_5_text")
    results = run(cases.gradients_with_shortcuts, folder, SAMPLES, [CP2], torch.bfloat16)
    assert_gradients(results, autograds(folder, tmp_path), record_property, 0.15)


def adapter_gradients(world, folder, keys):
    """Those of a second update, since an adapter's first factor gets none in the first."""
    engine, _ = cases.build(world, folder, (1, 1), ["model.lora.rank=4", RECOMPUTE, *keys])
    for lr in (1e-3, 0.0):
        metrics = cases.take_step(engine, cases.batch_of(world, engine, SAMPLES), lr)
    return cases.whole_gradients(engine), metrics, None


@slow
def test_lora_has_the_gradients_of_one_rank(ranks, model_folder, record_property):
    folder = model_folder("qwen3_5_text")
    ((alone, _, _),) = ranks(1).run(adapter_gradients, folder, ["actor.grad_clip=0"])
    assert any("linear_attn" in name for name in alone)
    results = ranks(2).run(adapter_gradients, folder, ["actor.grad_clip=0", CP2])
    assert_gradients(results, alone, record_property, 10 * TOLERANCE)


@slow
def test_the_fused_kernels_on_the_pretend_device(tmp_path, record_property):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_family(tmp_path / "model", "qwen3_5_text", **layers)
    gpus = Ranks(2, pretend_cuda=True)
    try:
        results = gpus.run(test_kernels.update, folder, torch.bfloat16, [CP2])
    finally:
        gpus.close()
    expected = test_kernels.expected_gradients(folder, tmp_path / "gradients")
    for result, launches, waits in results:
        assert_gradients([result], expected, record_property, 0.15)
        assert launches["causal_conv1d_bwd_kernel"] and launches["layer_norm_gated_bwd_kernel"]
        places = ("mixers", "delta", "context_parallel", "linear_attention")
        assert not [wait for wait in waits if any(place in wait for place in places)]
        record_property("waits", dict(waits))


@slow
def test_a_dry_run_foresees_the_peak(ranks, model_folder, record_property):
    keys = [*BATCH.split(), "actor.max_tokens_per_microbatch=224", CP2]
    measured = ranks(2).run(measured_peak, model_folder("qwen3_5_text"), keys)
    foreseen = foreseen_peaks(model_folder("qwen3_5_text"), keys, 2)
    record_property("peaks", (foreseen, measured))
    assert foreseen == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("value_heads", "tp", "cp", "message"),
    [
        (2, 1, 4, "context_parallel=4 does not divide this model's 2 heads in a recurrent layer"),
        (2, 2, 2, "tensor_parallel=2 x .* 2 heads in a recurrent layer. .* a divisor of 2"),
        (6, 1, 3, "4 attention heads. Make that product a divisor of 2"),
    ],
)
def test_heads_that_cannot_be_divided_are_named(tmp_path, value_heads, tp, cp, message):
    config = SHAPES["Qwen3.5-2B"].to_dict()
    config |= {"num_attention_heads": 4, "linear_num_key_heads": 2}
    config["linear_num_value_heads"] = value_heads
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        fit.check_layout(
            ModelSpec.read(tmp_path), ActorConfig(tensor_parallel=tp, context_parallel=cp)
        )
