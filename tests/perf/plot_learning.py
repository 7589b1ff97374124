"""Draws the learning curves of docs/performance.md. Needs matplotlib.

python tests/perf/plot_learning.py OUTPUT.png "LABEL=RUN,RUN,RUN" ...
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PANELS = {
    "reward, before any filter": ("filter/score_before_filter", "critic/score/mean"),
    "share of stale tokens": ("partial/stale_token_ratio",),
}


def curve(run, names):
    """Return a metric for every step of a run, interpolated at steps that scored nothing."""
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    name = next(name for name in names if any(name in line for line in lines))
    steps, values = zip(*((m["step"], m[name]) for m in lines if name in m), strict=True)
    return np.interp(range(1, lines[-1]["step"] + 1), steps, values)


if __name__ == "__main__":
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for axis, (title, names) in zip(axes, PANELS.items(), strict=True):
        for number, argument in enumerate(sys.argv[2:]):
            label, _, runs = argument.partition("=")
            curves = np.array([curve(run, names) for run in runs.split(",")])
            steps = np.arange(1, curves.shape[1] + 1)
            axis.plot(steps, curves.T, color=f"C{number}", alpha=0.25, linewidth=1)
            axis.plot(steps, curves.mean(0), color=f"C{number}", linewidth=2.2, label=label)
            print(f"{label}, {title}: first 3 {curves[:, :3].mean(1).round(2)}", end=" ")
            print(f"last 5 {curves[:, -5:].mean(1).round(2)} all {curves.mean(1).round(2)}")
        axis.set(title=title, xlabel="step", ylim=(-0.02, 1.02), xticks=[1, 5, 10, 15, 20])
    axes[0].legend()
    figure.savefig(sys.argv[1], dpi=90)
