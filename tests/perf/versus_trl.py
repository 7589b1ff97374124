"""TRL and megarl, one after the other, on the same prompts in the same order.

python -m tests.perf.versus_trl TRL_PYTHON [--gsm8k train.jsonl] [--steps N]

TRL runs in float32 with transformers' generation, no gradient checkpointing and tcmalloc. That is
not its best: its users run it with vLLM in the process and in bfloat16. On AMD's processors with
AVX-512 megarl multiplies matrices with oneDNN and TRL with torch's default kernel, which on some
(EPYC family 26) is half as fast. Means leave out the first step.
"""

import argparse
import ctypes.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from megarl.config import load_config
from megarl.data import arithmetic

ROOT = Path(__file__).parents[2]


def write_rows(file, rows, count, seed=0):
    """Write the first `count` rows of the order in which the quickstart takes them."""
    order = np.random.RandomState([seed, 0]).permutation(len(rows))
    file.write_text("".join(json.dumps(rows[i]) + "\n" for i in order[:count]))
    return file


def trl_command(python, file, limit):
    """Return the command that starts TRL, and the variables for its environment."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal")
    if not tcmalloc:
        sys.exit("TRL is faster with tcmalloc: apt-get install libtcmalloc-minimal4")
    script = ROOT / "tests" / "perf" / "trl_run.py"
    model = load_config("quickstart").model.path
    return [python, script, model, file, str(limit)], {
        "LD_PRELOAD": tcmalloc,
        "PYTHONPATH": str(ROOT),
    }


def run(name, command, **environment):
    output = subprocess.check_output(command, text=True, env=os.environ | environment)
    print(f"== {name}\n{output}", flush=True)
    rewards = list(map(float, re.findall(r"\| reward (\S+)", output)))
    seconds = float(re.search(r"whole step +(\S+) s", output)[1])
    memory = float(re.search(r"peak memory: (\S+)", output)[1])
    return name, seconds, memory, statistics.fmean(rewards[:3]), statistics.fmean(rewards[-5:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "trl_python", help="the interpreter of an environment that has trl and math-verify"
    )
    parser.add_argument("--gsm8k", type=Path, help="in place of the quickstart's sums")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    config = load_config("quickstart")
    rows = arithmetic.training_rows()
    limit = config.rollout.max_response_length
    if options.gsm8k:
        rows = list(map(json.loads, options.gsm8k.read_text().splitlines()))
        limit = 128

    with tempfile.TemporaryDirectory() as scratch:
        file = write_rows(Path(scratch, "train.jsonl"), rows, options.steps * 4)
        ours = [sys.executable, "-m", "megarl", "bench", "train", "--config=quickstart"]
        ours += [f"data.train_files={file}", "data.shuffle=false"]
        ours += [f"rollout.max_response_length={limit}", f"trainer.steps={options.steps}"]
        theirs, environment = trl_command(options.trl_python, file, limit)
        results = [
            run("TRL", theirs, **environment),
            run("megarl", ours),
            run("megarl, no skipping", [*ours, "actor.skip_zero_advantage=false"]),
        ]
    print(f"{'':<20}{'s/step':>8}{'speed':>8}{'GiB':>7}  reward: first 3, last 5")
    for name, seconds, memory, first, last in results:
        speed = results[0][1] / seconds
        print(f"{name:<20}{seconds:>8.1f}{speed:>7.2f}x{memory:>7.2f}{first:>17.2f}{last:>8.2f}")
