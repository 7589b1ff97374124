"""Trains the built-in example at the layout and precision that are fastest on this machine.

launch/quickstart.sh runs it. The arguments are those of `megarl train`, and win over its choices.
"""

import itertools
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megarl.cli.parser import make_parser
from megarl.compat import libraries
from megarl.config import Config, load_config
from megarl.config.checks import check_layout
from megarl.config.loading import named_keys
from megarl.utils.errors import UserError, exit_before_start

MOST_RANKS = 64
# Twenty steps at the recipe's rate would leave most weights as they are, once rounded to bfloat16.
BFLOAT16_LR = 3e-5


def has_bfloat16_instructions(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Say whether the CPU multiplies in bfloat16 itself. Emulated, that is eight times slower."""
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return "avx512_bf16" in flags or "amx_bf16" in flags


def count_gpus() -> int:
    """Count the GPUs that the job would use. nvidia-smi would ignore CUDA_VISIBLE_DEVICES."""
    if libraries.vllm_build() != "gpu":
        return 0
    import torch

    return torch.cuda.device_count()


def choose_ranks(config: Config, gpus: int) -> int:
    """Return the number of ranks: the fastest, or else the fewest that the parallel sizes fit.

    On a CPU one rank with all cores is fastest, since each rank reads all weights for each token.
    """
    wanted = 2 if gpus > 1 else 1
    counts = itertools.chain([wanted], range(1, MOST_RANKS + 1))
    return next((count for count in counts if fits(config, count)), wanted)


def choose_precision(named: set[str], has_bfloat16: bool) -> list[str]:
    """Return the keys for bfloat16, unless the user has named the model, its type or its rate."""
    if not has_bfloat16 or any(key == "actor.lr" or key.startswith("model.") for key in named):
        return []
    return ["model.dtype=bfloat16", f"actor.lr={BFLOAT16_LR}"]


def fits(config: Config, ranks: int) -> bool:
    try:
        check_layout(config.actor, config.rollout, ranks)
    except UserError:
        return False
    return True


def start(arguments: list[str]) -> None:
    arguments = ["--config", "quickstart", *arguments]
    options, overrides = make_parser().parse_known_args(["train", *arguments])
    try:
        config = load_config(options.config, overrides, note=lambda _: None)  # train prints them
    except UserError as error:
        exit_before_start(error)
    gpus = count_gpus()
    ranks = choose_ranks(config, gpus)
    keys = []
    if options.config == "quickstart":
        keys = choose_precision(named_keys(overrides), gpus > 0 or has_bfloat16_instructions())
    command = [sys.executable, str(Path(__file__).with_name("train.py")), *arguments, *keys]
    if ranks > 1:  # for one rank, torchrun would only add three seconds
        command[1:1] = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        # torchrun would give each rank one thread, however many cores this process may use.
        cores = len(os.sched_getaffinity(0))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // ranks, 1)))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    start(sys.argv[1:])
