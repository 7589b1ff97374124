"""Passes the device's memory, and the new weights, between the trainer and the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarl.distributed import device

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine


@dataclass
class ColocatedWeightSync:
    """It starts with the memory on the trainer's side. Asking twice for one side does nothing."""

    engine: "VllmEngine"
    actor: "TrainEngine"
    others: Sequence["TrainEngine"]
    sleeps: bool
    offloads: bool
    is_with_engine: bool = False

    def to_engine(self) -> None:
        """In stages, so that beside the engine's weights only the actor's need room."""
        if self.is_with_engine:
            return
        if self.offloads:
            self.actor.offload(weights=False)
            for model in self.others:
                model.offload(weights=True)
        device.release_cached_memory()
        if self.sleeps:
            self.engine.wake("weights")
        self.engine.load_weights(self.actor.weights())
        if self.offloads:
            self.actor.offload(weights=True)
        device.release_cached_memory()
        if self.sleeps:
            self.engine.wake("kv_cache")
        self.is_with_engine = True

    def to_trainer(self) -> None:
        if not self.is_with_engine:
            return
        if self.sleeps:
            self.engine.sleep()
        for model in (self.actor, *self.others):
            model.reload()
        self.is_with_engine = False
