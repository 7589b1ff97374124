"""Wall time from the launch to a validation score on the sums, for TRL and for megarl.

python -m tests.perf.time_to_score FOLDER [--score 0.4] [key=value ...]

The trainers are those of `versus_trl`, and the keys go to megarl. FOLDER keeps each finished run,
so the same command goes on after an interruption. The clock is this process's, and stops while a
trainer validates. TRL validates with its engine, so a score that rises shows that the engine
follows the updates.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

from megarl.data import arithmetic
from tests.perf.jobs import FASTEST_DTYPE, Job, Work

TRAINERS = ("TRL", "megarl")
EVERY = 2  # steps between validations


def run_to_score(trainer, seed, options):
    """Return each step's seconds since the launch and its score, until one is high enough."""
    work = Work(arithmetic.training_rows(), dtype=options.dtype, seed=seed, eval_every=EVERY)
    keys = options.keys if trainer == "megarl" else ()
    steps = []
    start = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Job(trainer, work, Path(scratch, "job"), keys) as job,
    ):
        while len(steps) < work.steps:
            line = job.next_step()
            score = next((v for k, v in line.items() if "/reward/mean@" in k), None)
            start += line.get("timing_s/testing", 0)
            steps.append((time.perf_counter() - start, score))
            if (score or 0) >= options.score:
                break
    return steps


def measure(trainer, seed, options):
    name = ", ".join([trainer, options.dtype, f"seed {seed}", f"score {options.score}"])
    record = options.folder / f"{name}.json"
    if not record.exists():
        steps = run_to_score(trainer, seed, options)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(steps))
    return json.loads(record.read_text())


def summary(runs, target):
    """Return each run's time to the score, the median time to step 1, and a later step's mean."""
    arrivals = [steps[-1][0] if steps[-1][1] >= target else math.inf for steps in runs]
    later = sum(steps[-1][0] - steps[0][0] for steps in runs) / sum(len(s) - 1 for s in runs)
    return arrivals, statistics.median(steps[0][0] for steps in runs), later


def plot(results, target, file):
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(8, 3.4), layout="constrained")
    for color, (trainer, runs) in zip(("C7", "C0"), results.items(), strict=True):
        median = statistics.median(summary(runs, target)[0])
        for seed, steps in enumerate(runs):
            points = [(seconds, score) for seconds, score in steps if score is not None]
            label = None if seed else f"{trainer}: {median:.0f} s"
            axis.plot(*zip(*points, strict=True), ".-", color=color, alpha=0.8, label=label)
    axis.axhline(target, color="black", linestyle=":", linewidth=1)
    axis.set(xlabel="seconds since launch", ylabel="validation score", xlim=0, ylim=0)
    axis.legend(title=f"to {target}, median of {len(runs)} seeds", loc="lower right")
    figure.savefig(file, dpi=100)


def parser():
    result = argparse.ArgumentParser()
    result.add_argument("folder", type=Path, help="for the runs' records and the plot")
    result.add_argument("keys", nargs="*", help="for megarl's runs")
    result.add_argument("--score", type=float, default=0.4)
    result.add_argument("--seeds", type=int, default=5)
    result.add_argument("--dtype", default=FASTEST_DTYPE)
    return result


if __name__ == "__main__":
    options = parser().parse_intermixed_args()
    results = {trainer: [] for trainer in TRAINERS}
    for seed in range(options.seeds):  # in turns, since a machine's speed drifts
        for trainer, runs in results.items():
            runs.append(measure(trainer, seed, options))
    theirs, _, their_step = summary(results["TRL"], options.score)
    print("| trainer | steps | seconds | sooner | to step 1, s | later steps, s | faster |")
    for trainer, runs in results.items():
        arrivals, first, step = summary(runs, options.score)
        print(
            f"| {trainer} | {', '.join(str(len(steps)) for steps in runs)} "
            f"| {', '.join(f'{seconds:.0f}' for seconds in arrivals)} "
            f"| {statistics.median(theirs) / statistics.median(arrivals):.2f}x "
            f"| {first:.1f} | {step:.2f} | {their_step / step:.2f}x |"
        )
    plot(results, options.score, options.folder / "time_to_score.png")
