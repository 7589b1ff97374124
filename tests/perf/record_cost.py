"""What the record costs: python -m tests.perf.record_cost [KEY=VALUE ...], or with --long.

The first trains (by default the quickstart), and times all of the record's work: that in the
training thread by the clock, and the background thread's by its processor time, as if none of it
overlapped. Steps differ too much for a comparison of two runs to show one per cent.

--long sends 10,000 steps of 32 short episodes through the real recorder, without a model, and
measures the disk and `megarl inspect` after 1,000 and after 10,000.
"""

import contextlib
import functools
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import megarl
from megarl.config import TrainerConfig
from megarl.record import files, updates
from megarl.record.journal import Journal, LossTap
from megarl.record.recorder import Recorder
from megarl.types import Episode, EpisodeSummary, Group, Rollout, Score, Sequence
from tests.support.recorded import Alone, metrics_of

TIMED = {
    Journal: ("add_pass", "add_optim_step"),
    Recorder: ("add_step", "mark", "_tidy", "_write_episodes", "_write_updates"),
    updates: ("write_step",),
}


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def share_of_a_step(folder, overrides):
    seconds = Counter()

    def timed(function, sign=1):
        @functools.wraps(function)
        def call(*arguments, **named):
            is_main = threading.current_thread() is threading.main_thread()
            clock = time.perf_counter if is_main else time.thread_time
            start = clock()
            try:
                return function(*arguments, **named)
            finally:
                seconds["training thread" if is_main else "background"] += sign * (clock() - start)

        return call

    def after_step(step, metrics):
        if step == 2:  # the first steps are slow, and import pyarrow's parts
            seconds.clear()
        else:
            seconds["step"] += metrics["timing_s/step"]
        tokens.append(metrics["perf/total_num_tokens"])

    tokens = []
    keys = [f"trainer.output_dir={folder}", "trainer.steps=6", "data.val_files=null", *overrides]
    with contextlib.ExitStack() as stack:
        for owner, names in TIMED.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        stack.enter_context(mock.patch.object(LossTap, "__call__", timed(LossTap.__call__)))
        watching = Journal.watching  # the loss itself is not the record's
        stack.enter_context(
            mock.patch.object(Journal, "watching", lambda j, loss: watching(j, timed(loss, -1)))
        )
        steps = (
            megarl.train(megarl.load_config("quickstart", keys), callbacks=[after_step]).step - 2
        )
    whole = seconds.pop("step")
    print(f"a step takes {whole / steps:.2f} s, and the record {seconds.total() / whole:.2%} of it")
    for name, value in seconds.items():
        print(f"  {name}: {1e3 * value / steps:.1f} ms")
    print(f"{bytes_in(folder / files.UPDATES) / sum(tokens):.1f} bytes a token of the batch")


def rollout_of(step):
    noise = random.Random(step)
    groups = []
    summaries = []
    for number in range(4 * step, 4 * step + 4):
        episodes = []
        for index in range(8):
            length = noise.randrange(2, 30)
            sequence = Sequence(noise.choices(range(5000), k=length), [0] + [1] * (length - 1))
            score = float(noise.random() < 0.4)
            episode = Episode([sequence], "stop", Score(score), score, noise.gauss(0, 1))
            episodes.append(episode)
            summaries.append(EpisodeSummary.of((number, index), episode, 0, step))
        groups.append(Group(number, episodes, row=noise.randrange(7000)))
    return Rollout(step, summaries, groups)


def long_run(folder):
    config = TrainerConfig()
    with Recorder(Alone(), folder, config, Journal(0, True, False), {}, {}) as recorder:
        for step in range(1, 10_001):
            metrics = metrics_of(step, **({"critic/score/max": 100} if step % 700 == 0 else {}))
            metrics |= {f"other/{number}": step / 7 for number in range(60)}
            recorder.add_step(step, rollout_of(step))
            recorder.mark(step, metrics)
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(metrics), file=file)
            if step % config.save_every == 0:
                (folder / "checkpoints" / f"step_{step}").mkdir(parents=True)
                for old in files.numbered_steps(folder / "checkpoints")[: -config.keep_checkpoints]:
                    if old not in recorder.held_checkpoints():
                        (folder / "checkpoints" / f"step_{old}").rmdir()
            if step in (1_000, 10_000):
                recorder.finish()
                measure(folder, step)


def measure(folder, steps):
    sizes = {name: bytes_in(folder / name) / 2**20 for name in (files.EPISODES, files.UPDATES)}
    print(f"{steps} steps:", ", ".join(f"{name} {size:.2f} MiB" for name, size in sizes.items()))
    for options in ([], ["--step", "700"], ["--row", "7"]):
        start = time.perf_counter()
        command = [sys.executable, "-m", "megarl", "inspect", folder, *options]
        subprocess.run(command, check=True, capture_output=True)
        print(f"  inspect {' '.join(options)}: {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1:] == ["--long"]:
            long_run(Path(scratch))
        else:
            share_of_a_step(Path(scratch), sys.argv[1:])
