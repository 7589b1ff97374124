"""Implements the command `megarl train`, which runs a training job."""

from megarl.config import Config
from megarl.distributed.runtime import sharing
from megarl.distributed.world import World
from megarl.run import train


def run(config: Config, world: World) -> None:
    with sharing(world):
        train(config)
