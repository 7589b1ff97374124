"""Trains on the forced lengths of `megarl bench rollout`, to time whole steps.

python tests/perf/whole_step.py key=value ...     (the times are in the run's metrics.jsonl)
"""

import sys

from megarl import environment
from megarl.config import load_config
from megarl.errors import exit_now

if __name__ == "__main__":
    environment.configure_libraries()
    from megarl.bench.workload import shape
    from megarl.commands import train
    from megarl.dist.watch import joined

    config = load_config(None, sys.argv[1:])
    with joined(config.trainer.timeout_s) as world:
        train.run(config, world, lambda job: shape(job, prompt_tokens=40, median=48, sigma=1.0))
    exit_now(0)
