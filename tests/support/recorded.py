"""`megarl inspect` and `megarl replay` in the tests' processes, and records without a model."""

import contextlib
import io
import json
import random
from unittest import mock

import numpy as np
import pyarrow as pa

from megarl.cli import main
from megarl.cli.parser import make_parser
from megarl.record import episodes, updates


def inspect(run, *options):
    """What `megarl inspect` prints. With --json, its lines as objects."""
    arguments, surplus = make_parser().parse_known_args(["inspect", str(run), *map(str, options)])
    with contextlib.redirect_stdout(io.StringIO()) as output, mock.patch("signal.signal"):
        main._inspect(arguments, surplus)
    text = output.getvalue()
    return [json.loads(line) for line in text.splitlines()] if "--json" in options else text


def replay_in_place(world, run, step, *options):
    """What `megarl replay` prints inside a running world. With --json, the object."""
    words = ["replay", str(run), "--step", str(step), *map(str, options)]
    arguments, overrides = make_parser().parse_known_args(words)
    joined = mock.patch.object(main, "_joined", lambda *_, **__: contextlib.nullcontext(world))
    with contextlib.redirect_stdout(io.StringIO()) as output, joined:
        main._replay(arguments, overrides)
    text = output.getvalue()
    return json.loads(text) if text and "--json" in options else text


def contents(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def metrics_of(step, **changes):
    """A plausible line of metrics.jsonl, with the noise of a small batch."""
    noise = random.Random(step)
    return {
        "step": step,
        "actor/grad_norm": noise.lognormvariate(0, 0.2),
        "actor/entropy": noise.gauss(1, 0.05),
        "critic/score/mean": sum(noise.random() < 0.4 for _ in range(32)) / 32,
        "critic/score/max": 1.0,
        "critic/score/min": 0.0,
        "training/fresh_probs_diff_mean": noise.gauss(3e-3, 2e-4),
        "tools/failures": 0,
    } | changes


def episode_rows(step, groups=2, samples=4):
    """Rows of the record for a step. The tasks "math" and "code" take turns."""
    noise = random.Random(step)
    rows = []
    for group in range((step - 1) * groups, step * groups):
        for sample in range(samples):
            score = float(noise.random() < 0.4)
            place = {"task": ("math", "code")[group % 2], "row": group % 1000, "group": group}
            numbers = {"score": score, "reward": score, "advantage": score - 0.4}
            sizes = {"length": noise.randrange(1, 500), "prompt_length": 20, "turns": 1}
            rest = {"stale_tokens": 0, "finish": "stop", "in_batch": True}
            maps = {"parts": {"acc": score}, "texts": {}}
            rows.append({"step": step, "sample": sample} | place | numbers | sizes | rest | maps)
    return rows


def write_episodes(run, step, rows, ranks=1):
    for rank in range(ranks):
        episodes.write_part(run, step, rank, rows[rank::ranks], ranks)


def write_tokens(run, step, rows, tokens=(5, 6, 7, 8, 9), prompt_length=2):
    """Record one pass over a step's episodes, which all have the same tokens."""
    mask = np.arange(len(tokens)) >= prompt_length
    trained = np.linspace(-2, -0.1, mask.sum())
    engine = np.zeros(len(tokens))
    engine[mask] = trained + 0.01
    sequences = []
    outputs = []
    for index, row in enumerate(rows):
        place = {name: row[name] for name in ("task", "row", "group", "sample")}
        arrays = np.array(tokens), mask, engine, np.where(mask, step - 1, -1)
        sequences.append(updates.RecordedSequence(0, 0, index, *arrays, **place, sequence=0))
        weight = np.full_like(trained, row["advantage"] or 0)
        outputs.append(updates.TokenOutputs(0, 0, index, trained, -trained, weight, 0 * weight))
    operations = [
        {"kind": "pass", "batch": 0, "is_first": True, "truncates": True},
        {"kind": "optim_step", "lr": 1e-6, "grad_norm": 1.0, "has_gradients": True},
    ]
    updates.write_sequences(run, step, 0, sequences)
    updates.write_outputs(run, step, 0, outputs)
    updates.write_step(run, updates.RecordedStep(step, operations, {}, {}, [0], [0]))


def write_long_run(run, steps, groups=2, samples=4):
    """Write the metrics and the merged episodes of a run, much faster than step by step."""
    run.mkdir(exist_ok=True)
    lines = (json.dumps(metrics_of(step)) + "\n" for step in range(1, steps + 1))
    (run / "metrics.jsonl").write_text("".join(lines))
    for first in range(1, steps + 1, episodes.STEPS_IN_A_BLOCK):
        held = range(first, min(first + episodes.STEPS_IN_A_BLOCK, steps + 1))
        rows = [row for step in held for row in episode_rows(step, groups, samples)]
        episodes._write_block(run, held, pa.Table.from_pylist(rows, episodes.SCHEMA), [])


class Alone:
    """A world of one rank."""

    rank = 0

    def __init__(self):
        self.said = []
        self.say = self.said.append

    def all_gather(self, value):
        return [value]
