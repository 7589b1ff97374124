"""The real vLLM engine, against plain transformers."""

from unittest import mock

import pytest
import torch

from megarl.config import RolloutConfig
from megarl.distributed import device
from megarl.models.files import find_model
from megarl.rollout.replica import Request
from megarl.utils.errors import UserError
from tests.support import oracle
from tests.support.models import FAMILY_MODELS, VOCAB, load_model
from tests.support.runs import forget_parallel_state

PROMPT = list(range(3, 93))


def build(folder):
    from megarl.rollout.engine import VllmEngine, engine_arguments

    forget_parallel_state()
    spec = find_model(str(folder))
    arguments = engine_arguments(spec, RolloutConfig(), torch.float32, 128, 40, sleeps=False)
    return VllmEngine(spec, arguments, with_log_probs=True, from_files=False)


def sample(world, folder, weights):
    """Forty different prompts at once, which is more than one engine step takes in."""
    engine = build(folder)
    engine.load_weights(weights.items())
    samples = {}
    for number in range(40):
        prompt = [number, *PROMPT]
        samples[f"{number:02d}"] = prompt, [], []
        engine.add(Request(f"{number:02d}", prompt, 20, 0.6, (), number, cache_version=0))
    while engine.busy:
        for delta in engine.step():
            samples[delta.id][1].extend(delta.tokens)
            samples[delta.id][2].extend(delta.logprobs)
    return list(samples.values())


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_an_engine_that_starts_from_dummy_weights_equals_transformers(ranks, model_folder, name):
    model = load_model(model_folder(name))
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    (samples,) = ranks(1).run(sample, model_folder(name), weights)
    for prompt, tokens, logprobs in samples[::8]:
        expected, _ = oracle.log_probs(model, prompt + tokens, [-1] * len(prompt) + [0] * 20, 0.6)
        assert (torch.tensor(logprobs) - expected).abs().max() < 1e-4
    assert VOCAB - 20 < max(token for _, tokens, _ in samples for token in tokens) < VOCAB


def sync_all_but_the_last(world, folder):
    engine = build(folder)
    tensors = [(name, torch.zeros(shape)) for name, shape in engine.spec.tensor_shapes().items()]
    messages = []
    for faulty in (tensors[:-1], tensors + tensors[-1:]):
        with pytest.raises(RuntimeError) as error:
            engine.load_weights(faulty)
        messages.append(str(error.value))
    return messages


def test_a_missing_or_repeated_tensor_is_an_error(ranks, model_folder):
    ((missing, repeated),) = ranks(1).run(sync_all_but_the_last, model_folder("llama"))
    assert "did not get model.norm.weight" in missing
    assert "model.norm.weight is unknown, repeated" in repeated


def cache_size(world, folder, gigabytes):
    from megarl.rollout.engine import engine_arguments

    config = RolloutConfig(kv_cache_gb=gigabytes)
    try:
        arguments = engine_arguments(find_model(str(folder)), config, torch.float32, 128, 4, False)
    except UserError as error:
        return str(error)
    return arguments["kv_cache_memory_bytes"]


def test_the_size_of_the_cache(ranks, model_folder):
    assert ranks(1).run(cache_size, model_folder("llama"), 0.25) == [2**28]
    assert "cannot hold one sequence" in ranks(1).run(cache_size, model_folder("llama"), 1e-6)[0]


def prefill_siblings(world, folder):
    engine = build(folder)
    for number in range(4):
        engine.add(Request(f"{number}", PROMPT, 1, 1.0, (), number, cache_version=0))
    return [delta.cached_tokens for delta in engine.step()]


def test_a_prompts_whole_blocks_are_prefilled_once(ranks, model_folder):
    assert ranks(1).run(prefill_siblings, model_folder("llama")) == [[0, 64, 64, 64]]


def gpu_arguments(world, folder, cuda_graphs):
    from vllm import EngineArgs

    from megarl.rollout.engine import engine_arguments

    spec, config = find_model(str(folder)), RolloutConfig(cuda_graphs=cuda_graphs)
    with mock.patch.object(device, "is_gpu", lambda: True):
        arguments = EngineArgs(**engine_arguments(spec, config, torch.bfloat16, 128, 4, True, True))
    return arguments.enable_sleep_mode, arguments.enforce_eager, arguments.kv_cache_memory_bytes


def test_vllm_takes_the_arguments_for_a_gpu(ranks, model_folder):
    assert ranks(1).run(gpu_arguments, model_folder("llama"), None) == [(True, False, None)]
    assert ranks(1).run(gpu_arguments, model_folder("llama"), False) == [(True, True, None)]
