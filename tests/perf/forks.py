"""An update on episodes that fork from a long history, with and without the prefix tree.

python -m tests.perf.forks [key=value ...]
"""

import random
import sys
import tempfile
import time
from pathlib import Path

import megarl

HISTORY = 1024
TURNS = 6
THOUGHT = 64
ANSWER = 16
OBSERVATION = 32
VOCABULARY = 8192
# Four of SmolLM2-135M's layers.
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "num_attention_heads": 9}
SHAPE |= {"num_key_value_heads": 3, "vocab_size": VOCABULARY, "max_position_embeddings": 4096}


def episode(rng):
    """Yield one sequence for each turn, as under a template that drops earlier reasoning."""

    def text(length):
        return rng.choices(range(VOCABULARY), k=length)

    context = text(HISTORY)
    for _ in range(TURNS):
        turn = text(THOUGHT + ANSWER)
        yield megarl.Sequence(context + turn, [0] * len(context) + [1] * len(turn))
        context = context + turn[THOUGHT:] + text(OBSERVATION)


def update(policy, sequences):
    start = time.perf_counter()
    policy.forward_backward(sequences, lambda logprobs, _: -logprobs, is_last=True)
    norm = policy.optim_step(lr=0.0)["grad_norm"]
    return time.perf_counter() - start, policy.take_stats()["computed_tokens"].total, norm


if __name__ == "__main__":
    _ = megarl.Policy  # sets the libraries' variables before torch is imported
    from tests.support.models import write_model

    sequences = list(episode(random.Random(0)))
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch), "llama", **SHAPE)
        for shares in ("false", "true"):
            keys = [f"model.path={scratch}", f"actor.share_prefixes={shares}", *sys.argv[1:]]
            with megarl.Policy(megarl.load_config(None, keys)) as policy:
                update(policy, sequences[:1])  # makes the optimizer
                best, tokens, norm = min(update(policy, sequences) for _ in range(2))
            seconds.append(best)
            print(f"share_prefixes={shares}: {best:.2f} s, {tokens:.0f} tokens, norm {norm:.6f}")
    print(f"the tree is {seconds[0] / seconds[1]:.2f}x as fast")
