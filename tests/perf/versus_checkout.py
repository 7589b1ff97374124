"""This checkout's step time beside another's, in turns: python -m tests.perf.versus_checkout OTHER

Both run the first steps of the quickstart on two ranks, with every sample computed.
"""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from tests.support.worlds import ROOT

ROUNDS = 2
BENCH = [
    "bench",
    "train",
    "--config=quickstart",
    "trainer.steps=5",
    "actor.skip_zero_advantage=false",
]


def step_seconds(checkout):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc_per_node=2"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    command = [*torchrun, "-m", "megarl", *BENCH]
    output = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    print(f"== {checkout}\n{output[output.index('Means over') :]}", flush=True)
    return float(re.search(r"whole step +(\S+) s", output)[1])


if __name__ == "__main__":
    checkouts = [Path(sys.argv[1]).resolve(), ROOT]
    seconds = {checkout: [] for checkout in checkouts}
    for number in range(ROUNDS):
        for checkout in checkouts[:: -1 if number % 2 else 1]:
            seconds[checkout].append(step_seconds(checkout))
    other, ours = (statistics.fmean(seconds[checkout]) for checkout in checkouts)
    print(f"a step takes {ours:.2f} s here and {other:.2f} s there: {other / ours:.2f}x")
