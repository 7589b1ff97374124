"""`megarl train`."""

import psutil

from megarl.builder import Builder
from megarl.config import Config
from megarl.distributed.world import World
from megarl.run import run as run_training


def run(config: Config, world: World) -> None:
    run_training(Builder(config, world), started=psutil.Process().create_time())
