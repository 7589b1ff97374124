"""What guards and outsized inputs cost: python -m tests.perf.overheads [checksums reply report]"""

import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import megarl
from tests.support.rigged import write_speaker

ROWS = [{"prompt": f"question {number}", "answer": number} for number in range(8)]


def steps(folder, keys, **code):
    lines = []
    config = megarl.load_config(None, [*keys, f"trainer.output_dir={tempfile.mkdtemp(dir=folder)}"])
    megarl.train(config, ROWS, callbacks=[lambda _, metrics: lines.append(metrics)], **code)
    return lines


def checksums(folder):
    """Measure the checksums' share of a save of SmolLM2-135M, which is 1.6 GB."""
    from megarl.checkpoint import checksums

    spent = []
    of_file = checksums.of_file

    def timed(path):
        start = time.perf_counter()
        result = of_file(path)
        spent.append(time.perf_counter() - start)
        return result

    keys = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "algorithm.name=sft"]
    with mock.patch.object(checksums, "of_file", timed):
        lines = steps(
            folder, [*keys, "data.batch_size=1", "trainer.steps=5", "trainer.save_every=1"]
        )
    rest = sum(line["timing_s/save_checkpoint"] for line in lines) - sum(spent)
    return f"{sum(spent) / 5:.2f} s on a save of {rest / 5:.2f} s: {sum(spent) / rest:.1%}"


def reply(folder):
    """Time a step in which every reply of the environment has 10 MB, against short replies."""
    keys = [f"model.path={write_speaker(folder / 'model')}", "trainer.steps=5", "rollout.n=4"]
    keys += ["data.batch_size=4", "rollout.max_turns=2", "rollout.tool_workers=2"]
    seconds = []
    for size in (2, 2_000_000):
        replies = lambda size=size, **_: [{"role": "tool", "content": "word " * size}]  # noqa: E731
        lines = steps(folder, keys, environment=replies)[1:]
        seconds.append(statistics.median(line["timing_s/step"] for line in lines))
    return f"{seconds[1]:.2f} s a step against {seconds[0]:.2f}: {seconds[1] / seconds[0]:.1f}x"


def report(folder):
    """Measure the peak memory of `megarl report` for 10,000 steps of 512 x 16 samples."""
    rng = random.Random(0)
    lengths = [[rng.randint(300, 4000) for _ in range(17)] for _ in range(512)]
    rollout = json.dumps({"replicas": 8, "cost": [0.01, 1e-5, 1e-8, 1e-5], "lengths": lengths})
    with (
        (folder / "metrics.jsonl").open("w") as metrics,
        (folder / "rollouts.jsonl").open("w") as log,
    ):
        for step in range(1, 10_001):
            values = {f"val-core/{i}" if i < 4 else f"other/{i}": rng.random() for i in range(90)}
            metrics.write(json.dumps({"step": step} | values) + "\n")
            log.write(f'{{"step": {step}, {rollout[1:]}\n')
    subprocess.run([sys.executable, "-m", "megarl", "report", folder], check=True)
    return f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB"


if __name__ == "__main__":
    for name in sys.argv[1:] or ["report", "reply", "checksums"]:
        with tempfile.TemporaryDirectory() as temporary:
            print(f"{name}: {globals()[name](Path(temporary))}")
