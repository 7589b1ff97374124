"""The activations that a rank holds for one long sequence, without and with context parallel.

python -m tests.perf.activation_memory [FAMILY...]

It fails if CP2 saves less than 40%.
"""

import sys
import tempfile
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from tests.distributed import trainer_cases as cases
from tests.support.batches import random_samples
from tests.support.families import write_family
from tests.support.models import write_model
from tests.support.peak_memory import most_allocated
from tests.support.worlds import Ranks

TOKENS = 8192
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "max_position_embeddings": TOKENS,
}
DELTA_NETS = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}  # as published
WRITERS = {
    "qwen3": lambda folder: write_model(folder, "qwen3", **SHAPE),
    "qwen3_5_text": lambda folder: write_family(folder, "qwen3_5_text", **SHAPE, **DELTA_NETS),
}


def peak_of_an_update(world, folder):
    """Return the most bytes that torch allocates during an update, over what it held before."""
    engine, _ = cases.build(world, folder, (1, 1), [f"actor.context_parallel={world.size}"])
    for length in (8, TOKENS - 9):  # the first makes the optimizer's state
        batch = cases.batch_of(world, engine, random_samples([[length]], [9]))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            cases.take_step(engine, batch, lr=0.0)
    return most_allocated(trace)


if __name__ == "__main__":
    from tests.perf.activation_memory import peak_of_an_update as on_rank

    worlds = [Ranks(1), Ranks(2)]
    savings = []
    for family in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = WRITERS[family](Path(scratch))
            alone, split = (max(ranks.run(on_rank, folder)) / 2**20 for ranks in worlds)
        savings.append(1 - split / alone)
        print(f"{family}: {alone:.0f} MiB, and at CP2 {split:.0f} MiB: {savings[-1]:.0%} less")
    for ranks in worlds:
        ranks.close()
    sys.exit(min(savings) < 0.4)
