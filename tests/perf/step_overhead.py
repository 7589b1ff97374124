"""megarl's own work between two engine steps: python -m tests.perf.step_overhead

It runs 1,024 requests on the real engine and a tiny random model, through the step loop and through
a bare loop that only gathers the tokens. Time inside vLLM's `step` is not counted.
"""

import itertools
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tests.support.worlds import Ranks

GROUPS = 64
SAMPLES = 16
TOKENS = 64
ROUNDS = 3
REQUESTS = GROUPS * SAMPLES


def bare_loop(engine):
    from megarl.rollout.replica import Request

    tokens = {str(number): [] for number in range(REQUESTS)}
    for number, name in enumerate(tokens):
        engine.add(Request(name, [1, number // SAMPLES], TOKENS, 1.0, (), number, 0))
    while engine.vllm.has_unfinished_requests():
        for output in engine.vllm.step():
            tokens[output.request_id] += output.outputs[0].token_ids
    engine.clear_cache()


def step_loop(engine, mesh):
    from tests.support.scripted import scripted_stream

    stream = scripted_stream(mesh, engine, [f"data.batch_size={GROUPS}"])
    (task,) = stream.runner.tasks
    task.sampling = replace(task.sampling, n=SAMPLES, response_limit=TOKENS, stop_ids=())
    stream.next_batch(version=0)


def timed(engine, loop):
    """Return the gaps after engine steps of all requests, and all time outside vLLM's steps."""
    step = engine.vllm.step
    spans = []

    def recording():
        start = time.perf_counter()
        outputs = step()
        spans.append((start, time.perf_counter(), len(outputs)))
        return outputs

    engine.vllm.step = recording
    start = time.perf_counter()
    loop()
    outside = time.perf_counter() - start - sum(end - start for start, end, _ in spans)
    engine.vllm.step = step
    pairs = itertools.pairwise(spans)
    return [after[0] - end for (_, end, count), after in pairs if count == REQUESTS], outside


def measure(world):
    import torch

    from megarl.compat.noise import quiet
    from megarl.config import RolloutConfig
    from megarl.models.files import find_model
    from megarl.rollout.arguments import engine_arguments
    from megarl.rollout.engine import VllmEngine
    from megarl.rollout.worker import replica_mesh
    from tests.support.models import MODELS, write_model

    with quiet(), tempfile.TemporaryDirectory() as folder:
        spec = find_model(str(write_model(Path(folder), **MODELS["llama"])))
        config = RolloutConfig(engine_kwargs={"max_num_seqs": REQUESTS})
        arguments = engine_arguments(spec, config, torch.float32, 2 + TOKENS, REQUESTS)
        engine = VllmEngine(spec, arguments, with_log_probs=True, from_files=True)
        mesh = replica_mesh(world, 1)
        loops = {"bare": lambda: bare_loop(engine), "megarl": lambda: step_loop(engine, mesh)}
        runs = {name: [] for name in loops}
        for _ in range(ROUNDS):  # in turns, so that a machine that slows down slows both
            for name, loop in loops.items():
                runs[name].append(timed(engine, loop))
    return {
        name: (
            statistics.median(gap for gaps, _ in each for gap in gaps),
            statistics.median(outside for _, outside in each),
        )
        for name, each in runs.items()
    }


if __name__ == "__main__":
    from tests.perf import step_overhead  # the rank finds a function by the name of its module

    rank = Ranks(1)
    (results,) = rank.run(step_overhead.measure, timeout=900)
    rank.close()
    print(
        "| loop | between two steps, ms | whole rollout outside vLLM's steps, ms |\n|---|---|---|"
    )
    for name, (gap, outside) in results.items():
        print(f"| {name} | {1e3 * gap:.2f} | {1e3 * outside:.0f} |")
    ratios = [ours / bare for ours, bare in zip(results["megarl"], results["bare"], strict=True)]
    print(f"| ratio | {ratios[0]:.2f}x | {ratios[1]:.2f}x |")
