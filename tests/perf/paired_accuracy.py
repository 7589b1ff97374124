"""Compares two outputs of `megarl generate`: python -m tests.perf.paired_accuracy BEFORE AFTER

Both answer the same rows once, so the standard error is that of the mean of the rows' differences.
"""

import json
import statistics
import sys
from pathlib import Path

import scipy.stats


def read(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


if __name__ == "__main__":
    before, after = map(read, sys.argv[1:])
    if [sample["prompt"] for sample in before] != [sample["prompt"] for sample in after]:
        sys.exit("the two files answer different prompts")
    for name, samples in (("before", before), ("after", after)):
        accuracy = statistics.fmean(sample["reward"] for sample in samples)
        cut = sum(sample["finish"] == "length" for sample in samples)
        print(f"{name}: {accuracy:.1%} of {len(samples)} are right; {cut} reach the length limit")
    changes = [new["reward"] - old["reward"] for old, new in zip(before, after, strict=True)]
    print(
        f"difference: {statistics.fmean(changes):+.1%}, standard error "
        f"{scipy.stats.sem(changes):.1%}; {changes.count(1)} gained, {changes.count(-1)} lost"
    )
