"""A step of TRL and of megarl, in turns: python -m tests.perf.versus_trl [--gsm8k train.jsonl]

Both stay loaded, and one is stopped while the other takes a step, since a machine's speed drifts.
Each has vLLM in its process and the machine's fastest precision, and computes every sample. Means
leave out the first two steps, in which memory is first touched. At its end TRL checks that its
engine follows its weights. In float32 on AMD's processors with AVX-512, megarl's trainer multiplies
matrices with oneDNN and TRL's with torch's default kernel, which on some is half as fast.
"""

import argparse
import contextlib
import json
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from megarl.data import arithmetic
from tests.perf.jobs import FASTEST_DTYPE, Job, Work

TRAINERS = ("TRL", "megarl")
WARM_UP = 2  # steps


def take_turn(job):
    """Let a job take one step, stop it, and return the step's metrics with its seconds and peak."""
    start = time.perf_counter()
    job.process.send_signal(signal.SIGCONT)
    line = job.next_step()
    job.process.send_signal(signal.SIGSTOP)
    return line | {"seconds": time.perf_counter() - start, "peak": job.peak_gib()}


def measure(work, steps, trl_options):
    results = {trainer: [] for trainer in TRAINERS}
    jobs = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        for _ in range(steps):
            for trainer in TRAINERS:
                if trainer not in jobs:
                    is_trl = trainer == "TRL"
                    # megarl would export its model in its last step, which is never reached.
                    own = replace(work, steps=steps if is_trl else steps + 1)
                    job = Job(trainer, own, Path(scratch, trainer), trl_options if is_trl else ())
                    jobs[trainer] = stack.enter_context(job)
                results[trainer].append(take_turn(jobs[trainer]))
                print(f"{trainer}: {results[trainer][-1]['seconds']:.2f} s", flush=True)
        jobs["TRL"].process.send_signal(signal.SIGCONT)
        if jobs["TRL"].process.wait():
            sys.exit("TRL's check of its engine failed, so there is no result")
    return results


def mean(lines, name):
    return statistics.fmean(line[name] for line in lines[WARM_UP:] or lines[-1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gsm8k", type=Path, help="in place of the quickstart's sums")
    parser.add_argument("--steps", type=int, help="8 on the sums, and 5 on GSM8K")
    parser.add_argument("--dtype", default=FASTEST_DTYPE)
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="in samples")
    options = parser.parse_args()
    work = Work(arithmetic.training_rows(), dtype=options.dtype)
    if options.gsm8k:
        rows = list(map(json.loads, options.gsm8k.read_text().splitlines()))
        work = replace(work, rows=rows, limit=128)
    steps = options.steps or (5 if options.gsm8k else 8)
    results = measure(work, steps, [f"--micro-batch={options.trl_micro_batch}"])

    print(f"| {work.dtype} | s a step | speed | tokens an answer | reward | peak GiB |")
    for trainer, lines in results.items():
        seconds = mean(lines, "seconds")
        print(
            f"| {trainer} | {seconds:.2f} | {mean(results['TRL'], 'seconds') / seconds:.2f}x "
            f"| {mean(lines, 'response_length/mean'):.1f} "
            f"| {mean(lines, 'critic/score/mean'):.2f} | {lines[-1]['peak']:.1f} |"
        )
