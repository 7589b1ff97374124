"""Wall time from launch to a validation score on the sums: TRL, and megarl plain and partial.

python -m tests.perf.time_to_score TRL_PYTHON FOLDER [--score 0.4] [key=value ...]

The keys go to the partial runs. FOLDER keeps each finished run, so the same command goes on after
an interruption. The clock is this process's, and stops while a trainer validates.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megarl.config import load_config
from megarl.data import arithmetic
from tests.perf.versus_trl import trl_command, write_rows

TRAINERS = ("TRL", "megarl", "megarl, partial rollout")
SEEDS = (0, 1, 2)
EVERY = 2  # steps between validations


def command_of(trainer, seed, scratch, options):
    """Return a trainer's command and environment. All get the same prompts and schedule."""
    config = load_config("quickstart")
    # TRL takes its number of steps from the rows. Partial rollout reads further than it trains.
    count = config.trainer.steps * config.data.batch_size if trainer == "TRL" else None
    train = write_rows(scratch / "train.jsonl", arithmetic.training_rows(), count, seed)
    if trainer == "TRL":
        command, environment = trl_command(
            options.trl_python, train, config.rollout.max_response_length
        )
        return [
            *command,
            f"--seed={seed}",
            f"--eval-every={EVERY}",
            f"--output={scratch / 'run'}",
        ], environment
    keys = [f"data.train_files={train}", "data.shuffle=false", f"trainer.seed={seed}"]
    keys += [f"trainer.eval_every={EVERY}", "trainer.eval_at_start=false"]
    keys += [f"trainer.output_dir={scratch / 'run'}"]
    if "partial" in trainer:
        keys += ["rollout.partial.mode=stop", *options.keys]
    return [sys.executable, "-m", "megarl", "train", "--config=quickstart", *keys], {}


def logged(job, file):
    """Yield each line of the job's metrics, as soon as it is written."""
    seen = 0
    is_running = True
    while is_running:
        time.sleep(0.02)
        is_running = job.poll() is None
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        yield from map(json.loads, lines[seen:])
        seen = len(lines)
    if job.returncode:
        sys.exit(f"{job.args} failed")


def measure(trainer, seed, options):
    """Return each step's seconds since the launch and its score, until one is high enough."""
    record = options.folder / f"{trainer}, seed {seed}, score {options.score}.json"
    if not record.exists():
        with tempfile.TemporaryDirectory() as scratch:
            command, environment = command_of(trainer, seed, Path(scratch), options)
            start = time.perf_counter()
            steps = []
            with subprocess.Popen(command, env=os.environ | environment) as job:
                for line in logged(job, Path(scratch, "run", "metrics.jsonl")):
                    start += line.get("timing_s/testing", 0)
                    score = next((v for k, v in line.items() if "/reward/mean@" in k), None)
                    if line["step"] > 0:
                        steps.append((time.perf_counter() - start, score))
                    if (score or 0) >= options.score:
                        job.kill()
                        break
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
    for color, (trainer, runs) in zip(("C7", "C0", "C1"), results.items(), strict=True):
        median = statistics.median(summary(runs, target)[0])
        for seed, steps in enumerate(runs):
            points = [(seconds, score) for seconds, score in steps if score is not None]
            label = None if seed else f"{trainer}: {median:.0f} s"
            axis.plot(*zip(*points, strict=True), ".-", color=color, alpha=0.8, label=label)
    axis.axhline(target, color="black", linestyle=":", linewidth=1)
    axis.set(xlabel="seconds since launch", ylabel="validation score", xlim=0, ylim=0)
    axis.legend(title=f"to {target}, median of {len(SEEDS)} seeds", loc="lower right")
    figure.savefig(file, dpi=100)


def parser():
    result = argparse.ArgumentParser()
    result.add_argument("trl_python", help="the interpreter of an environment that has trl")
    result.add_argument("folder", type=Path, help="for the runs' records and the plot")
    result.add_argument("keys", nargs="*", help="for the runs with partial rollout")
    result.add_argument("--score", type=float, default=0.4)
    return result


if __name__ == "__main__":
    options = parser().parse_intermixed_args()
    results = {trainer: [] for trainer in TRAINERS}
    for seed in SEEDS:  # in turns, since a machine's speed drifts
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
