"""TRL and megarl, one after the other, on the same prompts in the same order.

python -m tests.perf.versus_trl TRL_PYTHON [--gsm8k train.jsonl] [--steps N]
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
    options, config = parser.parse_args(), load_config("quickstart")
    rows, limit = arithmetic.training_rows(), config.rollout.max_response_length
    if options.gsm8k:
        rows, limit = list(map(json.loads, options.gsm8k.read_text().splitlines())), 128
    if not (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
        sys.exit("TRL is at its best with tcmalloc: apt-get install libtcmalloc-minimal4")

    order = np.random.RandomState([0, 0]).permutation(len(rows))  # the quickstart's own
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.writelines(json.dumps(rows[i]) + "\n" for i in order[: options.steps * 4])
        file.flush()
        ours = [sys.executable, "-m", "megarl", "bench", "train", "--config=quickstart"]
        ours += [f"data.train_files={file.name}", "data.shuffle=false"]
        ours += [f"rollout.max_response_length={limit}", f"trainer.steps={options.steps}"]
        theirs = [options.trl_python, ROOT / "tests" / "perf" / "trl_run.py", config.model.path]
        results = [
            run("TRL", [*theirs, file.name, str(limit)], LD_PRELOAD=tcmalloc, PYTHONPATH=str(ROOT)),
            run("megarl", ours),
            run("megarl, no skipping", [*ours, "actor.skip_zero_advantage=false"]),
        ]
    print(f"{'':<20}{'s/step':>8}{'speed':>8}{'GiB':>7}  reward: first 3, last 5")
    for name, seconds, memory, first, last in results:
        speed = results[0][1] / seconds
        print(f"{name:<20}{seconds:>8.1f}{speed:>7.2f}x{memory:>7.2f}{first:>17.2f}{last:>8.2f}")
