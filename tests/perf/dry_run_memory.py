"""A dry run's memory against the peak of a real trainer's tensors, on the CPU.

python -m tests.perf.dry_run_memory [key=value ...]
"""

import os
import sys

from megarl.models.files import find_model
from tests.support.peak_memory import foreseen_peaks, measured_peak
from tests.support.worlds import Ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = "data.batch_size=4 data.max_prompt_length=64 rollout.n=4 rollout.max_response_length=96"
LAYOUTS = {"one rank": (1, []), "DP2": (2, []), "PP2": (2, ["actor.pipeline_parallel=2"])}

if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = find_model(MODEL).folder
    for name, (size, layout) in LAYOUTS.items():
        keys = [*BATCH.split(), *layout, *sys.argv[1:]]
        ranks = Ranks(size)
        measured = ranks.run(measured_peak, folder, keys, timeout=600)
        ranks.close()
        for rank, foreseen in enumerate(foreseen_peaks(folder, keys, size)):
            sizes = f"dry run {foreseen / 2**30:.2f} GiB, measured {measured[rank] / 2**30:.2f}"
            print(f"{name}, rank {rank}: {sizes} ({foreseen / measured[rank] - 1:+.1%})")
