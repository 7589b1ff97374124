"""What coordination costs one rank as the job grows: python -m tests.perf.scale

It drives the real scheduler, status sync and balancer, and measures their times. The engines' speed
and a message's latency are assumed. Every rank knows a summary of every episode, so that part grows
with the global batch, while the tokens that a rank receives stay constant.
"""

import math
import pickle
import random
import statistics
import time

from megarl.config import PartialConfig
from megarl.distributed.balance import dp_shards, micro_batches
from megarl.rollout.cost_model import Cost
from megarl.rollout.scheduler import training_rules
from megarl.rollout.simulation import Simulation
from megarl.types import SequenceInfo
from tests.support.batches import summary

GROUPS_PER_REPLICA = 8
SAMPLES = 8
PROMPT = 200
COST = Cost(0.01, 1e-4, 2e-8, 2e-5)  # assumed, for a 7B model on a GPU
HOP_S = 50e-6  # assumed, for one message


def measure(replicas):
    rng = random.Random(0)
    batch = GROUPS_PER_REPLICA * replicas
    draws = (min(4096, math.ceil(rng.lognormvariate(math.log(256), 1))) for _ in iter(int, 1))
    lengths = [[PROMPT, *(next(draws) for _ in range(SAMPLES))] for _ in range(6 * batch)]
    rules = training_rules(batch, PartialConfig("stop", max_age=4, oversample=1.5))
    simulation = Simulation(rules, replicas, lengths, COST, hop_s=HOP_S)
    _, *steps = simulation.steps(3)

    answers = ((g, i, n) for g in steps[-1].groups for i, n in enumerate(simulation.of(g)[1:]))
    rows = [summary(group, index, PROMPT, length) for group, index, length in answers]
    sequences = [
        SequenceInfo(0, s.index, s.length, s.sampled, PROMPT * (s.index > 0), s.id) for s in rows
    ]
    start = time.perf_counter()
    shards = dp_shards(sequences, replicas)
    micro_batches(shards[0], 8192, 1)
    balancing = time.perf_counter() - start
    loads = [sum(row.length for row in shard) for shard in shards]

    def mean(name):
        return statistics.fmean(getattr(step, name) for step in steps)

    return {
        "replicas": replicas,
        "rollout, s": f"{mean('seconds'):.1f}",
        "scheduler, ms": f"{1e3 * mean('control_s'):.0f}",
        "a status message, bytes": f"{mean('status_bytes') / mean('status_rounds'):.0f}",
        "stop latency, ms": f"{1e3 * mean('stop_latency_s'):.0f}",
        "balancing, ms": f"{1e3 * balancing:.0f}",
        "fullest share": f"{max(loads) / statistics.fmean(loads):.2f}",
        "summaries, KB": f"{len(pickle.dumps((rows, sequences))) / 1e3:.0f}",
        "tokens, KB": f"{12 * max(loads) / 1e3:.0f}",
    }


if __name__ == "__main__":
    for replicas in (4, 16, 64, 256, 1024):
        result = measure(replicas)
        if replicas == 4:
            print("|", " | ".join(result), "|\n" + "|---" * len(result) + "|")
        print("|", " | ".join(map(str, result.values())), "|", flush=True)
