"""Starts the quickstart in megarl or in TRL, and follows its steps by the lines that it logs."""

import contextlib
import ctypes.util
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launch.quickstart import BFLOAT16_LR, has_bfloat16_instructions
from megarl.config import load_config

ROOT = Path(__file__).parents[2]
QUICKSTART = load_config("quickstart")
FASTEST_DTYPE = "bfloat16" if has_bfloat16_instructions() else "float32"


@dataclass(frozen=True)
class Work:
    """What both trainers do: the same prompts in the same order, with every sample computed."""

    rows: list
    steps: int = QUICKSTART.trainer.steps
    limit: int = QUICKSTART.rollout.max_response_length
    dtype: str = FASTEST_DTYPE
    seed: int = 0
    eval_every: int = 0

    @property
    def lr(self):
        return BFLOAT16_LR if self.dtype == "bfloat16" else QUICKSTART.actor.lr


class Job:
    """A running trainer, "TRL" or "megarl", with all cores. Leaving the context kills it."""

    def __init__(self, trainer, work, folder, extra=()):
        folder.mkdir()
        file = folder / "train.jsonl"
        order = np.random.RandomState([work.seed, 0]).permutation(len(work.rows))
        file.write_text("".join(json.dumps(work.rows[i]) + "\n" for i in order[:1000]))
        self._log = folder / "run" / "metrics.jsonl"
        self._seen = 0
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        if trainer == "TRL":
            environment["LD_PRELOAD"] = _tcmalloc()
        arguments = _trl_arguments if trainer == "TRL" else _megarl_arguments
        command = [sys.executable, *map(str, arguments(work, file, self._log.parent)), *extra]
        self.process = subprocess.Popen(command, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def next_step(self):
        """Wait for the next training step to end, and return its metrics."""
        while True:
            has_ended = self.process.poll() is not None
            lines = []
            with contextlib.suppress(FileNotFoundError):
                lines = self._log.read_text().split("\n")[:-1]
            for line in map(json.loads, lines[self._seen :]):
                self._seen += 1
                if line["step"] > 0:
                    return line
            if has_ended:
                sys.exit(f"{self.process.args} ended early")
            time.sleep(0.02)

    def peak_gib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 2**20


def _tcmalloc():
    library = ctypes.util.find_library("tcmalloc_minimal")
    return library or sys.exit("TRL is faster with tcmalloc: apt-get install libtcmalloc-minimal4")


def _trl_arguments(work, file, output):
    script = ROOT / "tests" / "perf" / "trl_run.py"
    options = [f"--lr={work.lr}", f"--seed={work.seed}", f"--eval-every={work.eval_every}"]
    model = QUICKSTART.model.path
    return [script, model, file, output, work.dtype, work.limit, work.steps, *options]


def _megarl_arguments(work, file, output):
    keys = {
        "data.train_files": file,
        "data.shuffle": "false",
        "model.dtype": work.dtype,
        "rollout.max_response_length": work.limit,
        "actor.lr": work.lr,
        "actor.skip_zero_advantage": "false",
        "trainer.steps": work.steps,
        "trainer.seed": work.seed,
        "trainer.output_dir": output,
    }
    if work.eval_every:
        keys |= {"trainer.eval_every": work.eval_every, "trainer.eval_at_start": "false"}
    else:
        keys["data.val_files"] = "null"
    overrides = [f"{key}={value}" for key, value in keys.items()]
    return ["-m", "megarl", "train", "--config=quickstart", *overrides]
