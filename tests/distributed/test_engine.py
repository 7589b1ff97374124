"""The real vLLM engine, against plain transformers."""

import contextlib
import logging
import random
import signal
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from megarl.config import RolloutConfig
from megarl.models.files import find_model
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.replica import Request
from megarl.utils.errors import UserError
from tests.support import oracle
from tests.support.models import FAMILY_MODELS, VOCAB, load_model
from tests.support.runs import forget_parallel_state

PROMPT = list(range(3, 93))


def build(folder, asynchronous=False, dtype=torch.float32, **settings):
    from megarl.rollout.engine import VllmEngine

    forget_parallel_state()
    spec = find_model(str(folder))
    arguments = engine_arguments(spec, RolloutConfig(**settings), dtype, 128, 40)
    with asynchronous_scheduling() if asynchronous else contextlib.nullcontext():
        return VllmEngine(spec, arguments, with_log_probs=True, from_files=False)


def asynchronous_scheduling():
    """vLLM switches it off on a CPU, where it gains nothing. Its code runs there all the same."""
    from vllm.platforms.cpu import CpuPlatform

    original = CpuPlatform.check_and_update_config

    def check(config):
        original(config)
        config.scheduler_config.async_scheduling = True

    return mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(check))


def weights_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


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
    (samples,) = ranks(1).run(sample, model_folder(name), weights_of(model))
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


def prefill_siblings(world, folder):
    engine = build(folder)
    for number in range(4):
        engine.add(Request(f"{number}", PROMPT, 1, 1.0, (), number, cache_version=0))
    return [delta.cached_tokens for delta in engine.step()]


def test_a_prompts_whole_blocks_are_prefilled_once(ranks, model_folder):
    assert ranks(1).run(prefill_siblings, model_folder("llama")) == [[0, 64, 64, 64]]


def interrupt_a_batch(world, folder):
    engine = build(folder, asynchronous=True)
    engine.add(Request("0", PROMPT, 20, 1.0, (), 0, cache_version=0))
    counts = [len(step()) for step in (engine.step, engine.step, engine.drain, engine.drain)]
    for action in (lambda: engine.load_weights([]), lambda: engine.abort(["0"]), engine.sleep):
        assert engine.step() == []
        with pytest.raises(RuntimeError, match="still in flight"):
            action()
    return counts


def test_a_batch_in_flight_is_drained_and_never_overtaken(ranks, model_folder):
    assert ranks(1).run(interrupt_a_batch, model_folder("llama")) == [[0, 1, 1, 0]]


def freed_blocks(world, folder):
    engine = build(folder)
    ids = [f"{number:02d}" for number in range(12)]
    orders = []
    for abort in (engine.abort, engine.vllm.abort_request):
        for number, request_id in enumerate(ids):
            engine.add(Request(request_id, [number, *PROMPT], 9, 1.0, (), 0, cache_version=0))
        engine.step()
        cache = engine.vllm.engine_core.engine_core.scheduler.kv_cache_manager
        with mock.patch.object(cache, "free", wraps=cache.free) as free:
            abort(ids)
        orders.append([call.args[0].request_id[:2] for call in free.call_args_list])
    return ids, *orders


def test_aborted_requests_free_their_blocks_in_the_given_order(ranks, model_folder):
    ((ids, ours, vllms),) = ranks(1).run(freed_blocks, model_folder("llama"))
    assert ours == ids == sorted(vllms)
    assert vllms != ids, "vLLM keeps the order now, so one call can abort all"


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def process_state():
    root = logging.getLogger()
    handlers = [signal.getsignal(number) for number in signal.Signals]
    return handlers, list(root.handlers), root.level, list(warnings.filters), torch.set_num_threads


def start_in_turn(world, models):
    from megarl.rollout.engine import VllmEngine

    forget_parallel_state()
    config = RolloutConfig(tensor_parallel=world.size)
    seed(5)
    expected, answers, groups = (draws(), process_state()), [], []
    for folder, weights in models:
        spec = find_model(str(folder))
        seed(5)
        engine = VllmEngine(
            spec, engine_arguments(spec, config, torch.float32, 128, 4), True, False
        )
        assert (draws(), process_state()) == expected
        engine.load_weights(weights.items())
        engine.add(Request("0", PROMPT, 20, 1.0, (), 0, cache_version=0))
        answers.append([delta for _ in range(3) for delta in engine.step()])
        runner = engine.vllm.model_executor.driver_worker.model_runner
        tensors = [*runner.model.parameters(), *runner.kv_caches]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        del runner, tensors
        engine.sleep()
        engine.close()
        engine.close()
        alive = [s().nbytes() for s in storages if s() is not None]
        assert len(storages) > 20 and not alive, (len(storages), alive)
        assert world.all_gather(world.rank) == list(range(world.size))
        torch.distributed.barrier()
        groups.append(len(torch.distributed.distributed_c10d._world.pg_map))
    assert groups[0] == groups[1]
    return answers


def test_a_closed_engine_leaves_the_process_to_another_models(ranks, model_folder):
    folders = [model_folder("llama"), model_folder("qwen3")]
    models = list(map(load_model, folders))
    answers, _ = ranks(2).run(
        start_in_turn, list(zip(folders, map(weights_of, models), strict=True))
    )
    for model, deltas in zip(models, answers, strict=True):
        tokens = PROMPT + [delta.tokens[0] for delta in deltas]
        expected, _ = oracle.log_probs(model, tokens, [-1] * len(PROMPT) + [0] * 3, 1.0)
        assert [delta.logprobs[0] for delta in deltas] == pytest.approx(expected.tolist(), abs=1e-4)


def start_with_too_small_a_cache(world, folder):
    from megarl.rollout.engine import VllmEngine

    forget_parallel_state()
    spec = find_model(str(folder))
    arguments = engine_arguments(spec, RolloutConfig(), torch.float32, 128, 4)
    with pytest.raises(UserError) as error:
        VllmEngine(spec, arguments | {"kv_cache_memory_bytes": 2**16}, True, from_files=False)
    return str(error.value)


def test_an_engine_without_enough_memory_names_the_keys(ranks, model_folder):
    (message,) = ranks(1).run(start_with_too_small_a_cache, model_folder("llama"))
    assert "No available memory" in message and "rollout.kv_cache_gb" in message
