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
from megarl.utils.errors import UserError, exit_before_start

MOST_RANKS = 64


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


def choose(config: Config, gpus: int, has_bfloat16: bool) -> tuple[int, list[str]]:
    """Return the number of ranks, and the keys to add to the user's.

    On a CPU one rank with all cores is fastest, since each rank would read all weights for each
    token. Parallel sizes get the fewest ranks that fit them.
    """
    wanted = 2 if gpus > 1 else 1
    counts = itertools.chain([wanted], range(1, MOST_RANKS + 1))
    ranks = next((count for count in counts if fits(config, count)), wanted)
    takes_bfloat16 = not gpus and has_bfloat16 and config.model.dtype == "auto"
    return ranks, ["model.dtype=bfloat16"] if takes_bfloat16 else []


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
    ranks, keys = choose(config, count_gpus(), has_bfloat16_instructions())
    command = [sys.executable, str(Path(__file__).with_name("train.py")), *arguments, *keys]
    if ranks > 1:  # for one rank, torchrun would only add three seconds
        command[1:1] = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        # torchrun would give each rank one thread, however many cores this process may use.
        cores = len(os.sched_getaffinity(0))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // ranks, 1)))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    start(sys.argv[1:])
