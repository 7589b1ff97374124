"""Weight sync: how the trainer's weights reach the rollout engine.

`WeightSync` is the seam for other placements, and `Builder.weight_sync` chooses one.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine


class WeightSync(Protocol):
    """All ranks call these together. Asking twice for the same side does nothing."""

    is_with_engine: bool  # the trainer's models cannot compute before `to_trainer`

    def start_engine(self, build: Callable[[], "VllmEngine"]) -> "VllmEngine":
        """Make room for the engine, and build it."""

    def add_model(self, model: "TrainEngine") -> None:
        """A reference, critic or teacher that shares the actor's devices."""

    def weights_changed(self) -> None:
        """The engine's copy is now out of date."""

    def to_engine(self) -> None:
        """Make the engine ready to generate with the trainer's latest weights."""

    def to_trainer(self) -> None:
        """Make the trainer's models ready to compute."""

    def close(self) -> None:
        """End the engine, if one was started. Another may start later."""
