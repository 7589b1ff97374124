"""Forward and backward passes of four delta nets, by length: python -m tests.perf.delta_net

It sets megarl beside transformers on Qwen3.5's linear attention layers. Both run plain torch.
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch

import megarl
from tests.support.families import write_family
from tests.support.models import load_model


def measure(run, tokens):
    """Return a pass's CPU seconds, and the MiB that autograd keeps for the backward pass."""
    kept = {}
    seconds = []

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run(tokens)
    for _ in range(3):
        start = time.process_time()
        run(tokens)
        seconds.append(time.process_time() - start)
    return statistics.median(seconds), sum(kept.values()) / 2**20


def main(folder):
    settings = {"layer_types": ["linear_attention"] * 4, "max_position_embeddings": 8192}
    model = load_model(write_family(Path(folder), "qwen3_5_text", **settings))

    def in_transformers(tokens):
        ids = torch.tensor([tokens])
        model(ids, labels=ids, use_cache=False).loss.backward()

    def in_megarl(tokens):
        sequence = megarl.Sequence(tokens, [0] + [1] * (len(tokens) - 1))
        policy.forward_backward([sequence], lambda logprobs, _: -logprobs)

    with megarl.Policy(megarl.load_config(None, [f"model.path={folder}"])) as policy:
        for length in (512, 5120):
            for run in (in_megarl, in_transformers):
                seconds, mib = measure(run, [3 + i % 90 for i in range(length)])
                print(f"{length} tokens {run.__name__}: {seconds:.2f} s, {mib:.0f} MiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
