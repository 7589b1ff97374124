"""The trainer alone on random models, dense and with experts. It needs no vLLM and no network.

python -m tests.perf.trainer_speed [key=value ...], or the same under torchrun.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import megarl

# On a GPU: Qwen3-0.6B, and four layers of Qwen3-30B-A3B.
LARGE = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 4096}
DENSE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
DENSE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
SPARSE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
SPARSE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
STEPS = 5
GROUPS = 8
ANSWERS = 8


def random_sequences(vocabulary, prompt_length, median):
    rng = random.Random(0)
    for _ in range(GROUPS):
        prompt = rng.choices(range(vocabulary), k=prompt_length)
        for _ in range(ANSWERS):
            length = min(1 + round(median * rng.lognormvariate(0, 0.7)), 4 * median)
            tokens = prompt + rng.choices(range(vocabulary), k=length)
            yield megarl.Sequence(tokens, [0] * prompt_length + [1] * length)


def measure(folder, lengths):
    from megarl.distributed import device
    from megarl.observability.metrics import matmul_rate

    with megarl.Policy(megarl.load_config(None, [f"model.path={folder}", *sys.argv[1:]])) as policy:
        engine = policy.engine
        seconds = []
        own = list(random_sequences(engine.spec.vocab, *lengths))[policy.rank :: policy.world_size]
        for _ in range(STEPS):
            policy.take_stats()
            start = time.perf_counter()
            policy.forward_backward(own, lambda logprobs, _: -logprobs, is_last=True)
            policy.optim_step()
            device.synchronize()
            seconds.append(time.perf_counter() - start)
        stats = policy.take_stats()
        step = statistics.median(seconds[1:])
        peak = matmul_rate(policy.world, engine.megatron.params_dtype, seconds=1)
        policy.world.say(
            f"{folder.name} on {device.describe()[0]}: {step:.3f} s a step, "
            f"{stats['computed_tokens'].total / step:.0f} tokens/s, "
            f"{3 * stats['forward_flops'].total / step / peak:.0%} of the matrix-product rate, "
            f"peak {device.peak_memory_gib():.1f} GiB"
        )


if __name__ == "__main__":
    _ = megarl.Policy  # sets the libraries' variables before torch is imported
    from megarl.distributed import device
    from megarl.distributed.runtime import shared_world
    from tests.support.models import MODELS, write_model

    shapes = {"dense": MODELS["qwen3"], "experts": MODELS["qwen3_moe"]}
    if device.is_gpu():
        shapes["dense"] = {"family": "qwen3", **LARGE, **DENSE}
        shapes["experts"] = {"family": "qwen3_moe", **LARGE, **SPARSE}
    world = shared_world(timeout_s=1800)
    with tempfile.TemporaryDirectory() as scratch:
        for name, shape in shapes.items():
            folder = Path(scratch, name)
            if world.rank == 0:
                write_model(folder, **shape)
            measure(world.all_gather(folder)[0], (256, 512) if device.is_gpu() else (32, 32))
            world.barrier()
