"""The memory that a real trainer's tensors take on the CPU, beside what a dry run foresees."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from megarl.cli.plan import shaped
from megarl.config import load_config
from megarl.distributed import device
from megarl.dry_run.processes import measure
from tests.distributed import trainer_cases as cases
from tests.support.batches import random_samples


def measured_peak(world, folder, keys):
    """The most bytes that a rank's tensors take at once, in its second update."""
    config = load_config(None, keys)
    groups = config.data.batch_size
    lengths = [[config.rollout.max_response_length] * config.rollout.n] * groups
    samples = random_samples(lengths, [config.data.max_prompt_length] * groups)
    layout = (config.actor.tensor_parallel, config.actor.pipeline_parallel)
    before = _bytes_of_all_tensors()
    engine, _ = cases.build(world, folder, layout, keys, device.dtype(config.model.dtype))
    cases.take_step(engine, cases.batch_of(world, engine, samples), lr=0.0)
    resident = _bytes_of_all_tensors() - before
    # Only for one update, since the profiler misses what gloo's threads free at its end.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        cases.take_step(engine, cases.batch_of(world, engine, samples), lr=0.0)
    return resident + most_allocated(trace)


def most_allocated(trace):
    """The most bytes that torch's allocator held during a profile, over what it held before."""
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes))


def _bytes_of_all_tensors():
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors})


def foreseen_peaks(folder, keys, ranks):
    """The same by dry runs, for each rank."""
    config = load_config(None, [f"model.path={folder}", *keys])
    stages = config.actor.pipeline_parallel
    with shaped(config, ranks) as job:
        peaks = [measure(job, stage).peak for stage in range(stages)]
    return [peaks[rank * stages // ranks] for rank in range(ranks)]
