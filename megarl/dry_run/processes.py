"""Runs each dry run in a process of its own, since it changes torch and Megatron for good."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

from megarl.compat import noise
from megarl.distributed import device
from megarl.planning.budget import Budget
from megarl.planning.shape import JobShape
from megarl.planning.trainer_memory import TrainerMemory

_LIBRARIES = "megarl.dry_run.libraries"
_MOST_PROCESSES = 4


def confirmed(budgets: list[Budget]) -> list[Budget]:
    """Replace the estimate of each budget's fullest pipeline stages by a dry run's figures.

    Those are the stage that the formulas take for the fullest, and the last, which has the logits.
    """
    runs = []
    for number, budget in enumerate(budgets):
        peaks = [stage.peak for stage in budget.stages]
        runs += [(number, rank) for rank in {peaks.index(max(peaks)), len(peaks) - 1}]
    workers = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    with ThreadPoolExecutor(workers) as threads:
        results = list(threads.map(lambda run: measure(budgets[run[0]].job, run[1]), runs))

    stages = [list(budget.stages) for budget in budgets]
    for (number, rank), result in zip(runs, results, strict=True):
        stages[number][rank] = result
    return [replace(budget, stages=each) for budget, each in zip(budgets, stages, strict=True)]


def measure(job: JobShape, pp_rank: int) -> TrainerMemory:
    """Dry-run one rank of a pipeline stage, and return the memory that its tensors needed."""
    # The server imports the libraries once, and each run is a fork of it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_LIBRARIES])
    # New descriptions, since the old ones' caches compare their weights' mappings by identity.
    job = replace(job, trained=(*map(replace, job.trained),), frozen=(*map(replace, job.frozen),))
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure_here, job, pp_rank, device.is_gpu()).result()


def _measure_here(job: JobShape, pp_rank: int, is_gpu: bool) -> TrainerMemory:
    import megarl.dry_run.libraries  # noqa: F401
    from megarl.dry_run.trainer import DryTrainer

    with noise.quiet():
        return DryTrainer(job, pp_rank, is_gpu).memory()
