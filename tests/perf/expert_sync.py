"""The host time of syncing 18,432 expert tensors to vLLM: python -m tests.perf.expert_sync

The model has Qwen3-30B-A3B's 48 layers of 128 experts, but tiny ones, so the time is the host's and
not the copies'. The baseline hands vLLM each tensor by itself. The time is that of the whole sync:
the trainer's stream and the engine's load.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.support.worlds import Ranks

LAYERS = 48
EXPERTS = 128
ROUNDS = 3


def measure(world, rounds):
    import torch

    from megarl.rollout import weight_loader
    from megarl.training.engine import TrainEngine
    from tests.distributed import test_engine, trainer_cases
    from tests.support.models import MODELS, write_model

    sizes = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "hidden_size": 32}
    ways = {"each tensor": lambda _, stream: stream, "by layer": weight_loader.stack_experts}
    times = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), **MODELS["qwen3_moe"] | sizes)
        engine = test_engine.build(folder)
        mesh, config = trainer_cases.mesh_and_config(world, (1, 1), [])
        actor = TrainEngine(mesh, engine.spec, config.actor, torch.float32, 1.0)
    for _ in range(rounds):  # in turns, so that a machine that slows down slows both
        for name, stack in ways.items():
            with mock.patch.object(weight_loader, "stack_experts", stack):
                start = time.process_time()
                engine.load_weights(actor.weights())
                times[name].append(time.process_time() - start)
            print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
    return times


if __name__ == "__main__":
    from tests.perf import expert_sync  # the rank finds a function by the name of its module

    rank = Ranks(1)
    (times,) = rank.run(expert_sync.measure, ROUNDS, timeout=900)
    rank.close()
    baseline, ours = map(statistics.median, times.values())
    print("| experts go to vLLM | CPU seconds, median | range |\n|---|---|---|")
    for name, each in times.items():
        print(f"| {name} | {statistics.median(each):.2f} | {min(each):.2f} to {max(each):.2f} |")
    print(f"| ratio | {ours / baseline:.3f} | |")
