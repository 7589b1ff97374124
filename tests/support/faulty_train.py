"""launch/train.py with one fault planted in the first attempt's step 2: FAULT=KIND:PLACE:RANK."""

import os
import signal
import sys
import time
from pathlib import Path


def strike(kind):
    print(f"fault at {time.time()}", flush=True)
    if kind == "raise":
        raise ArithmeticError("planted")
    if kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)


def plant(kind, place):
    from megarl.batch_sources import SampledBatches
    from megarl.rollout.engine import VllmEngine
    from megarl.training import logprobs, state

    owner, name = {
        "rollout": (VllmEngine, "step"),
        "backward": (logprobs._ChunkedSoftmax, "backward"),
        "save": (state, "save"),
    }[place]
    collect = SampledBatches.next_batch

    def arming(source, version):
        if version == 1:
            setattr(owner, name, lambda *_: strike(kind))
        return collect(source, version)

    SampledBatches.next_batch = arming


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from megarl.__main__ import main
    from megarl.compat import libraries

    libraries.configure_libraries()
    from megarl.cli import train

    kind, place, rank = os.environ["FAULT"].split(":")
    if os.environ["RANK"] == rank and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        run = train.run
        train.run = lambda *arguments: (plant(kind, place), run(*arguments))
    main(["train", *sys.argv[1:]])
