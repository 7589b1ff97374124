"""What saves time or memory must change no gradient."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.compat import torch_matmul
from megarl.distributed import device
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import LAYOUTS, assert_gradients, at
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.models import MODELS, load_model, write_model

SAMPLES = random_samples()
SOME_ZERO = [s | {"advantage": 0.0} if s["group"] == 1 or s["sample"] == 2 else s for s in SAMPLES]


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@at(*LAYOUTS)
def test_gradients_with_every_shortcut_on(run, model_folder, name, record_property):
    model = load_model(model_folder(name))
    expected = oracle.gradients(model, oracle.grpo_loss(model, SOME_ZERO, 1.0))
    results = run(cases.gradients_with_shortcuts, model_folder(name), SOME_ZERO)
    assert_gradients(results, expected, record_property)


@at("one")
def test_the_work_is_counted_as_it_is_done(run, model_folder):
    def metrics(*overrides):
        return run(cases.gradients, model_folder("llama"), SOME_ZERO, overrides)[0][1]

    # Each prompt once, and then the answers less their last tokens. The second group has none.
    assert metrics()["perf/computed_tokens"] == (11 + 0 + 1 + 29) + (40 + 4 + 4 + 2)
    whole = metrics("actor.skip_zero_advantage=false")["perf/computed_tokens"]
    assert whole == (11 + 36) + (1 + 36) + (40 + 18)
    assert metrics("algorithm.entropy_coef=0.1")["perf/computed_tokens"] == whole

    one = run(cases.gradients, model_folder("llama"), SAMPLES[:1])[0][1]  # 11 tokens in, 1 out
    layer = 11 * 48 * (128 + 64 + 64 + 128 + 3 * 80) + 2 * 66 * 128
    assert one["perf/update_tflop"] * 1e12 == pytest.approx(6 * (4 * layer + 48 * 101))


@at("one", "PP2xDP2")
def test_a_batch_without_any_advantage_is_still_compared(run, model_folder):
    samples = [sample | {"advantage": 0.0} for sample in SAMPLES]
    gradients, metrics, _ = run(cases.gradients, model_folder("llama"), samples)[0]
    assert oracle.norm(gradients) == 0 and "training/rollout_probs_diff_max" in metrics


def gradients_by_onednn(world, folder, layout):
    """On any processor, and however small the products are. Also the kernels that ran."""
    with (
        mock.patch.multiple(torch_matmul, _LEAST_WORK=1, has_faster_kernel=lambda: True),
        torch.profiler.profile() as profile,
    ):
        result = cases.gradients(world, folder, layout, SAMPLES)
    return result, {event.key for event in profile.key_averages()}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@at("TP2")
def test_onednn_takes_all_products_and_changes_no_gradient(run, model_folder, record_property):
    model = load_model(folder := model_folder("qwen2"))
    results, kernels = zip(*run(gradients_by_onednn, folder), strict=True)
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    assert_gradients(results, expected, record_property)
    assert "mkldnn::_linear_pointwise" in kernels[0]
    assert not kernels[0] & {"aten::mm", "aten::addmm"}


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def memory_of_an_update(world, folder, layout, samples, overrides=()):
    """The largest tensor made, and how many numbers the forward pass kept for the backward pass."""
    engine, _ = cases.build(world, folder, layout, overrides)
    batch = cases.batch_of(world, engine, samples)
    assert engine.optimizer  # making it moves the weights, and activations may get their addresses
    model = engine.chunks[0]
    parameters = {p.data_ptr() for p in model.parameters()}
    kept = []

    def keep(tensor):
        kept.append(0 if tensor.data_ptr() in parameters else tensor.numel())
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    model.register_forward_pre_hook(lambda *_: hooks.__enter__())
    model.register_forward_hook(lambda *_: hooks.__exit__())
    with mock.patch.object(device, "logits_per_chunk", lambda: 2**16), Sizes() as sizes:
        cases.take_step(engine, batch, lr=0.0)
    return sizes.largest, sum(kept)


@at("one")
def test_no_tensor_holds_all_tokens_by_the_vocabulary(run, tmp_path):
    folder = write_model(tmp_path, **MODELS["llama"], vocab_size=8000)
    samples = random_samples(lengths=[[200] * 4], prompts=[10])
    ((largest, _),) = run(memory_of_an_update, folder, samples)
    assert largest < 800 * 8000 / 10


@at("one")
def test_recompute_keeps_little_for_the_backward_pass(run, model_folder):
    ((_, plain),) = run(memory_of_an_update, model_folder("llama"), SAMPLES)
    ((_, few),) = run(memory_of_an_update, model_folder("llama"), SAMPLES, ["actor.recompute=true"])
    assert few < plain / 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@at("one", "TP2xDP2")
def test_offload_frees_everything_and_changes_nothing(run, model_folder, dtype):
    for plain, offloaded, held in run(
        cases.train_with_offload, model_folder("qwen3"), SAMPLES, dtype
    ):
        assert all(torch.equal(plain[name], offloaded[name]) for name in plain)
        whole, without_optimizer, nothing = held
        assert whole > 2.5 * without_optimizer > 0 == nothing


def count_collectives(world, folder, layout):
    engine, _ = cases.build(world, folder, layout)
    with mock.patch("megarl.training.weights.dist", wraps=torch.distributed) as calls:
        names = [name for name, _ in engine.weights()]
    return len(names), len(calls.mock_calls)


@at("TP2xPP2")
def test_weights_travel_in_buckets(run, model_folder):
    assert set(run(count_collectives, model_folder("llama"))) == {(38, 4)}
