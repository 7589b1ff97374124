"""How much each phase of a step slows beside busy processes: python -m tests.perf.busy_neighbours

One job with all cores takes its steps alone and beside the others in turns. With five of them on
two cores, a fair share alone would make it 3.5 times slower. Setting
GOMP_SPINCOUNT=300000, OpenMP's default, shows a job whose threads always spin.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from megarl.data import arithmetic
from tests.perf.jobs import FASTEST_DTYPE, Job, Work

PHASES = ("update_weights", "gen", "update_actor", "step")


@contextlib.contextmanager
def busy_processes(count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--processes", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default=FASTEST_DTYPE)
    options = parser.parse_args()
    work = Work(arithmetic.training_rows(), steps=3 * options.rounds + 2, dtype=options.dtype)
    alone = []
    beside = []
    keys = ["actor.lr=1e-9"]  # a model that learns gives shorter answers in the later steps
    with (
        tempfile.TemporaryDirectory() as scratch,
        Job("megarl", work, Path(scratch, "job"), keys) as job,
    ):
        job.next_step()
        for _ in range(options.rounds):
            job.next_step()  # in which the job warms up, or finds that it is alone again
            alone.append(job.next_step())
            with busy_processes(options.processes):
                beside.append(job.next_step())
    print(f"| phase | alone, s | beside {options.processes}, s | slower |")
    for phase in PHASES:
        fast, slow = (
            statistics.fmean(line[f"timing_s/{phase}"] for line in lines)
            for lines in (alone, beside)
        )
        print(f"| {phase} | {fast:.2f} | {slow:.2f} | {slow / fast:.1f}x |")
