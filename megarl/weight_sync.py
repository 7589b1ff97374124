"""Syncs weights from trainer to engine, which take turns on a GPU as in verl's hybrid engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from megarl.distributed import device

if TYPE_CHECKING:
    from megarl.judge.judges import Judges
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine


@dataclass
class WeightSync:
    """Streams the actor's weights into the engine, and hands the device's memory back and forth.

    All ranks call each method together. Asking twice for the same side does nothing.
    """

    actor: "TrainEngine"
    sleeps: bool  # the engine drops its weights and KV cache while the trainer works
    offloads: bool  # the trainer's models wait in host memory while the engine works
    others: list["TrainEngine"] = field(default_factory=list)  # reference, critic, teacher
    judges: "Judges | None" = None  # they sleep when the engine does
    engine: "VllmEngine | None" = None
    is_with_engine: bool = False  # the trainer's models cannot compute before `to_trainer`
    _engine_is_current: bool = False

    def start_engine(self, build: Callable[[], "VllmEngine"]) -> "VllmEngine":
        """Start the rollout engine, with as much GPU memory free as it will have in rollouts."""
        self.is_with_engine = True  # from here on, so that `to_trainer` can undo a failed start
        if self.offloads:
            for model in (self.actor, *self.others):
                model.offload(weights=True)
        device.release_cached_memory()
        self.engine = build()
        self.to_trainer()
        return self.engine

    def add_model(self, model: "TrainEngine") -> None:
        """Register a reference, critic or teacher model, to be offloaded along with the actor."""
        self.others.append(model)

    def weights_changed(self) -> None:
        """Note that the engine's copy of the weights is out of date."""
        self.to_trainer()
        self._engine_is_current = False

    def to_engine(self) -> None:
        """Make the engine ready to generate with the trainer's latest weights.

        This goes in stages, so that beside the engine's weights only the actor's need room.
        """
        assert self.engine is not None
        if self.is_with_engine:
            return
        self.is_with_engine = True
        if self.offloads:
            self.actor.offload(weights=False)
            for model in self.others:
                model.offload(weights=True)
        device.release_cached_memory()
        if self.sleeps:
            self.engine.wake("weights")
        if self.sleeps or not self._engine_is_current:
            self.engine.load_weights(self._weights())
        if self.offloads:
            self.actor.offload(weights=True)
        device.release_cached_memory()
        if self.sleeps:
            self.engine.wake("kv_cache")
        if self.sleeps and self.judges:
            self.judges.wake()
        self._engine_is_current = True

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the actor's weights, with a heartbeat after each, as a large model's take long."""
        for named in self.actor.weights():
            yield named
            self.actor.mesh.world.note_progress()

    def to_trainer(self) -> None:
        """Hand the GPU to the trainer: let vLLM sleep if enabled, and reload offloaded models."""
        if not self.is_with_engine:
            return
        if self.sleeps and self.judges:
            self.judges.sleep()
        if self.sleeps and self.engine:
            self.engine.sleep()
        for model in (self.actor, *self.others):
            model.reload()
        self.is_with_engine = False

    def close(self) -> None:
        """Shut down the vLLM engine, if one was started. Another may start later."""
        if self.engine:
            self.engine.close()
        self.engine = None
        self._engine_is_current = False
