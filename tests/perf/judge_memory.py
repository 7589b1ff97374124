"""SmolLM2-360M judges SmolLM2-135M: the peak of all the job's processes, against doctor's forecast.

python -m tests.perf.judge_memory [key=value ...]
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.worlds import ROOT

GIB = 2**30
KEYS = [
    "--config=quickstart",
    "reward.judge=HuggingFaceTB/SmolLM2-360M-Instruct",
    f"reward.function={ROOT}/examples/judge_ranks.py:rank",
    "reward.timeout_s=120",
    "data.batch_size=1",
    "rollout.n=4",
    "rollout.max_response_length=16",
    "data.val_files=null",
    "trainer.steps=10",
]


def megarl(command, keys):
    return [sys.executable, "-m", "megarl", command, *keys]


def tree_memory(root):
    """The bytes of a process and of each descendant. A shared page is divided among its users."""
    sizes = {}
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                name = " ".join(process.cmdline()[:5]).replace(sys.executable, "python")
                sizes[f"{process.pid} {name:.50}"] = process.memory_full_info().pss
    return sizes


def main():
    with tempfile.TemporaryDirectory() as folder:
        keys = [*KEYS, f"trainer.output_dir={folder}/run", *sys.argv[1:]]
        report = subprocess.run(megarl("doctor", keys), stdout=subprocess.PIPE, text=True).stdout
        print(report[report.index("memory: about") :], flush=True)
        foreseen = float(re.search(r"memory: about ([\d.]+) GiB", report)[1])

        peak = {}
        with psutil.Popen(megarl("train", keys)) as job:
            while job.poll() is None:
                peak = max(peak, tree_memory(job), key=lambda sizes: sum(sizes.values()))
                time.sleep(0.25)
        if job.returncode:
            sys.exit("the run failed")
        lines = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
    steps = [line for line in map(json.loads, lines) if line["step"]]
    for name, size in peak.items():
        print(f"{size / GIB:5.2f} GiB  {name}")
    failures = sum(step["reward/failures"] for step in steps)
    updates = sum(step["actor/grad_norm"] > 0 for step in steps)
    seconds = sum(step["timing_s/step"] for step in steps) / len(steps)
    print(f"{len(steps)} steps of {seconds:.1f} s, {updates} with a gradient, {failures} failures")
    measured = sum(peak.values()) / GIB
    print(f"peak {measured:.2f} GiB, foreseen {foreseen:.2f} GiB")
    sys.exit(measured > foreseen)


if __name__ == "__main__":
    main()
