"""What megarl reads of the real engine's KV cache, against vLLM's blocks and the model's inputs."""

import contextlib

import pytest
import torch

from megarl.config import RolloutConfig
from megarl.models.files import find_model
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.replica import Request
from tests.distributed.test_engine import asynchronous_scheduling
from tests.support.runs import forget_parallel_state

REQUESTS = 12
PROMPT = 40
ANSWER = 150
# As on a GPU. The requests are greedy, since the CPU's chunked prefill fails on seeded ones.
CHUNKED = {"enable_chunked_prefill": True, "max_num_batched_tokens": 48, "max_num_seqs": 16}


def overfill(world, folder, blocks, as_on_gpu):
    """Run one request alone, then two in turn, and then more than the cache holds."""
    from megarl.rollout.engine import VllmEngine

    forget_parallel_state()
    spec = find_model(str(folder))
    arguments = engine_arguments(spec, RolloutConfig(), torch.float32, 256, REQUESTS)
    arguments |= {"num_gpu_blocks_override": blocks} | (CHUNKED if as_on_gpu else {})
    with asynchronous_scheduling() if as_on_gpu else contextlib.nullcontext():
        engine = VllmEngine(spec, arguments, with_log_probs=False, from_files=True)
    inputs = []
    (model,) = engine.vllm.apply_model(lambda model: model)
    embedding = next(m for m in model.modules() if type(m).__name__ == "VocabParallelEmbedding")
    embedding.register_forward_pre_hook(lambda _, args: inputs.append(len(args[0])))

    def run(numbers):
        inputs.clear()
        for number in numbers:
            engine.add(Request(f"{number:02d}", [3 + number] * PROMPT, ANSWER, 0.0, (), 0, 0))
        while engine.busy:
            engine.step()
        return engine.cache_use.take()

    alone = run([REQUESTS])
    engine.keep_free(1.0)  # which only an empty engine ignores
    in_turn = run([REQUESTS + 1, REQUESTS + 2])
    engine.keep_free(0.0)
    together = run(range(REQUESTS))
    size = engine.cache_size
    engine.close()
    return size, alone, in_turn, together, inputs


@pytest.mark.parametrize(
    ("name", "blocks", "as_on_gpu"),
    [
        ("llama", 25, True),
        pytest.param("llama", 25, False, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 30, True, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", 12, False, marks=pytest.mark.slow),
    ],
)
def test_the_counts_are_those_of_the_engine(ranks, model_folder, name, blocks, as_on_gpu):
    ((size, alone, in_turn, together, inputs),) = ranks(1).run(
        overfill, model_folder(name), blocks, as_on_gpu
    )
    needed = PROMPT + ANSWER - 1  # the last token is no input
    assert (alone.computed_tokens, alone.recomputed_tokens, alone.preemptions) == (needed, 0, 0)
    slack = size.windowed * size.block / 2  # a window spans now more blocks, now fewer
    assert alone.usage_max * size.tokens == pytest.approx(size.footprint(needed), abs=slack + 1e-6)
    assert (in_turn.steps, in_turn.usage_max) == (2 * alone.steps, alone.usage_max)

    # Beside recurrent states a block is longer than these sequences, so that none outgrows its own.
    assert (together.preemptions > 0) == (together.recomputed_tokens > 0) == (size.state == 0)
    assert together.usage_max > 0.9
    assert (together.steps, together.computed_tokens) == (len(inputs), sum(inputs))
    assert together.recomputed_tokens == sum(inputs) - REQUESTS * needed
