"""Weight sync into the real engine: stacked experts, and the repairs of `compat/vllm_reload.py`."""

from unittest import mock

import pytest
import torch

from megarl.compat import vllm_reload
from megarl.models.files import find_model
from megarl.rollout.replica import Request
from megarl.rollout.weight_loader import stack_experts
from tests.distributed.test_engine import PROMPT, build
from tests.support import oracle
from tests.support.models import MODELS, load_model, write_model


def test_a_layers_experts_become_three_tensors_in_any_order(model_folder):
    spec = find_model(str(model_folder("mixtral")))
    tensors = {name: torch.randn(shape) for name, shape in spec.tensor_shapes().items()}
    stacked = dict(stack_experts(spec, reversed(tensors.items())))
    assert len(tensors) - len(stacked) == spec.layers * 3 * (spec.experts - 1)
    name = "model.layers.2.block_sparse_moe.experts.{}.w3.weight"
    rows = [tensors[name.format(expert)] for expert in range(spec.experts)]
    assert torch.equal(stacked[name.format(0)], torch.stack(rows))


def errors_after_a_sync(world, folder, repairs):
    """The engine's error in a log-prob with all repairs, and without each in turn."""
    engine, model = build(folder), load_model(folder)
    weights = oracle.as_in_files(model, {k: v.detach() for k, v in model.named_parameters()})

    def error():
        engine.clear_cache()
        engine.add(Request("0", PROMPT, 1, 1.0, (), 0, cache_version=0))
        (delta,) = engine.step()
        expected, _ = oracle.log_probs(model, [*PROMPT, *delta.tokens], [-1] * len(PROMPT) + [0], 1)
        return abs(delta.logprobs[0] - expected.item())

    errors = {}
    for repair in repairs:
        engine.load_weights((name, torch.ones_like(value)) for name, value in weights.items())
        with mock.patch.object(vllm_reload, repair, lambda model: None):
            engine.load_weights(weights.items())
        errors[repair] = error()
    engine.load_weights(weights.items())
    return error(), errors


def test_vllms_cpu_kernels_still_need_their_weights_packed_again(ranks, tmp_path):
    """If leaving a repair out does no harm after an upgrade, it can go."""
    folder = write_model(tmp_path, **MODELS["qwen3_moe"], tie_word_embeddings=True)
    repairs = ["forget_expert_kernels", "repack_tied_head"]
    ((repaired, errors),) = ranks(1).run(errors_after_a_sync, folder, repairs)
    assert repaired == pytest.approx(0, abs=1e-4)
    assert [repair for repair in repairs if errors[repair] < 1e-3] == []


def count_packings(world, folder):
    """How often a matrix of the embedding's shape is packed for one sync and one token."""
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

    model = load_model(folder)
    weights = oracle.as_in_files(model, {k: v.detach() for k, v in model.named_parameters()})
    engine = build(folder)
    with mock.patch.object(utils.ops, "create_onednn_mm", wraps=utils.ops.create_onednn_mm) as pack:
        engine.load_weights(weights.items())
        engine.add(Request("0", PROMPT, 1, 1.0, (), 0, cache_version=0))
        engine.step()
    rows = pad_vocab_size(model.config.vocab_size)
    return sum(call.args[0].shape[1] == rows for call in pack.call_args_list)


def test_a_sync_packs_the_lm_head_and_not_the_embedding(ranks, model_folder):
    assert ranks(1).run(count_packings, model_folder("qwen3")) == [1]
