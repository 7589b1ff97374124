"""Rollouts with a KV cache for a sixth of the batch's tokens: python -m tests.perf.tight_cache

One engine takes turns between two streams of the same prompts and seeds. One is admitted by the
room in the cache. The other is told that the cache has no bound, and so leaves all to vLLM.
The model is that of partial_speed.py. Further arguments are config keys. For two replicas, start it
with `torchrun --nproc_per_node=2` and `data.batch_size=32`. Both sides of a step sample the same
answers, so the gain's standard error comes from the steps' own gains.
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import megarl
from megarl import engines
from megarl.build import load_job
from megarl.distributed.watchdog import joined
from megarl.rollout.dealer import Dealer
from megarl.rollout.scheduler import training_rules
from megarl.rollout.stream import RolloutStream
from megarl.utils.errors import exit_now
from tests.perf.partial_speed import WORKLOAD, write_model

KEYS = ["data.batch_size=16", "rollout.n=8", "rollout.kv_cache_gb=0.0064", "trainer.steps=8"]
SIDES = ("all at once", "by room")


def needed_tokens(summary, cache):
    """Count an episode's tokens that an ample cache computes, where a group shares its prompt."""
    shared = cache.shared_tokens(summary.prompt_length) if summary.index else 0
    return summary.length - 1 - shared


def count_idle_time(seconds):
    """Add up for how long this replica has no request, and for how long a group waits meanwhile."""
    deal = Dealer.deal
    since = {}

    def counting(dealer, *args, **kwargs):
        plan = deal(dealer, *args, **kwargs)
        now = time.perf_counter()
        seconds.update({name: now - start for name, start in since.items()})
        since.clear()
        if not (plan.stop or dealer._runner.is_decoding):
            since["idle"] = now
            if dealer._waiting:
                since["idle beside a group"] = now
        return plan

    Dealer.deal = counting


def measure(job):
    """Return each side's metrics and seconds in each step but the first."""
    config = job.config
    engine = engines.start_engine(job, engines.load_of_tasks(job), from_files=True)
    real = engine.cache_size
    sizes = dict(zip(SIDES, (real._replace(tokens=1e12), real), strict=True))
    rules = training_rules(config.data.batch_size, config.rollout.partial)
    streams = {}
    for side in SIDES:
        worker = engines.make_worker(job, engine)
        streams[side] = RolloutStream(worker, job.tasks, job.weights, rules, config.rollout.partial)
    steps = {side: [] for side in SIDES}
    idle = Counter()
    count_idle_time(idle)
    for step in range(config.trainer.steps):
        for side in SIDES[:: -1 if step % 2 else 1]:
            engine.cache_size = sizes[side]
            idle.clear()
            start = time.perf_counter()
            cpu_start = time.process_time()
            rollout = streams[side].next_batch(step)
            figures = Counter(rollout.metrics)
            figures["seconds"] = time.perf_counter() - start
            figures["cpu"] = time.process_time() - cpu_start
            figures["tokens"] = sum(needed_tokens(summary, real) for summary in rollout.summaries)
            figures.update(sum(job.world.all_gather(idle), Counter()))
            job.world.say(f"step {step + 1}  {describe(side, figures, 1)}")
            if step:
                steps[side].append(figures)
    return steps, real.tokens


def describe(side, sums, steps):
    return (
        f"{side:<12} {sums['engine/computed_tokens'] / sums['tokens']:.3f} computed a token, "
        f"{sums['engine/steps'] / steps:.0f} engine steps, "
        f"{sums['engine/kv_cache_usage/mean'] / steps:.0%} of the cache in use, "
        f"{sums['seconds'] / steps:.2f} s, {sums['cpu'] / steps:.2f} s of CPU, "
        f"{sums['idle'] / steps:.2f} s idle, {sums['idle beside a group'] / steps:.3f} s of them "
        "while a group waits"
    )


def gain(before, after, clock):
    return after["tokens"] / after[clock] / (before["tokens"] / before[clock])


def summarize(job, figures, capacity):
    steps = job.config.trainer.steps - 1
    totals = {side: sum(figures[side], Counter()) for side in SIDES}
    before, after = (totals[side] for side in SIDES)
    replicas = job.world.size // job.config.rollout.tensor_parallel
    lines = [f"\nThe batch has {after['tokens'] / steps / capacity / replicas:.1f} caches' tokens."]
    lines += [describe(side, totals[side], steps) for side in SIDES]
    for clock in ("seconds", "cpu"):
        gains = [gain(*pair, clock) for pair in zip(*figures.values(), strict=True)]
        error = statistics.stdev(gains) / steps**0.5
        lines.append(f"gain by {clock}: {gain(before, after, clock):.3f}x +- {error:.3f}")
    job.world.say("\n".join(lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch))
        keys = [*WORKLOAD, *KEYS, f"model.path={scratch}", *sys.argv[1:]]
        config = megarl.load_config(None, keys)
        with joined(600, generates=True) as world, load_job(config, world) as job:
            summarize(job, *measure(job))
    exit_now(0)
