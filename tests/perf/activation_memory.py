"""The activations that a rank holds for one long sequence, without and with context parallel.

python -m tests.perf.activation_memory
"""

import tempfile
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from tests.distributed import trainer_cases as cases
from tests.support.batches import random_samples
from tests.support.models import write_model
from tests.support.peak_memory import most_allocated
from tests.support.worlds import Ranks

TOKENS = 8192
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8}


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

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(Path(scratch), "qwen3", max_position_embeddings=TOKENS, **SHAPE)
        for size in (1, 2):
            ranks = Ranks(size)
            print(f"CP{size}: {max(ranks.run(on_rank, folder)) / 2**20:.0f} MiB")
            ranks.close()
