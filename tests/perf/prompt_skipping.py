"""Sampled tokens until a validation score, with and without `algorithm.skip_constant_prompts`.

python -m tests.perf.prompt_skipping [SEEDS]

A small random model must write at least so many capitals in 12 tokens. Of 80 prompts 32 ask for
none and 32 for more than fit. The other 16 ask for 3 to 10, so while the model learns, some stop
being too hard and others become too easy. Validation has only that kind, as no other can change.
"""

import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path

import megarl
from megarl.utils.errors import exit_now

TARGET = 0.7
VALIDATION = "val-core/capitals/reward/mean@16"
BETWEEN = [*range(3, 11)] * 2
WANTED = [0] * 32 + [13] * 32 + BETWEEN
SETTINGS = [
    "algorithm.name=dapo",
    "algorithm.overlong_penalty=0",
    "algorithm.max_dropped_batches=null",
    "data.batch_size=4",
    "rollout.n=8",
    "rollout.max_response_length=12",
    "rollout.deterministic=true",
    "rollout.val_n=16",
    "rollout.val_temperature=1",
    "reward.workers=1",
    "actor.lr=3e-4",
    "trainer.steps=60",
    "trainer.eval_every=1",
    "trainer.save_every=0",
    "trainer.resume=never",
]


def rows(wanted):
    return [
        {"question": f"{number}: {count} capitals", "answer": count, "data_source": "capitals"}
        for number, count in enumerate(wanted)
    ]


def reward(data_source, solution_str, ground_truth, extra_info):
    return float(sum(map(str.isupper, solution_str)) >= int(ground_truth))


def measure(scratch, seed, skips):
    keys = [f"model.path={scratch}/model", f"trainer.output_dir={scratch}/run"]
    keys += [f"trainer.seed={seed}", f"algorithm.skip_constant_prompts={skips}"]
    steps = []

    def until_target(_, metrics):
        steps.append(metrics)
        return metrics[VALIDATION] >= TARGET

    with contextlib.redirect_stdout(io.StringIO()):
        config = megarl.load_config(None, SETTINGS + keys)
        megarl.train(config, rows(WANTED), rows(BETWEEN), reward, callbacks=[until_target])
    first = steps[0][VALIDATION]
    last = steps[-1][VALIDATION]
    assert last >= TARGET, f"the run ended at {last}"
    tokens = sum(m["perf/response_tokens"] + m["filter/dropped_tokens"] for m in steps)
    passed = sum(4 + m["filter/dropped_groups"] + m.get("filter/skipped_prompts", 0) for m in steps)
    print(
        f"seed {seed}, skipping {skips}: from {first:.2f} to {last:.2f} in {len(steps)} steps, "
        f"{passed / len(WANTED):.1f} epochs and {tokens:.0f} sampled tokens",
        flush=True,
    )
    return tokens


if __name__ == "__main__":
    from tests.support.models import MODELS, write_model

    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch, "model"), **MODELS["llama"])
        seeds = range(int(sys.argv[1]) if sys.argv[1:] else 3)
        gains = [measure(scratch, seed, False) / measure(scratch, seed, True) for seed in seeds]
    each = ", ".join(f"{gain:.2f}" for gain in gains)
    print(f"skipping needs {statistics.median(gains):.2f}x fewer tokens, the median of {each}")
    exit_now(0)
