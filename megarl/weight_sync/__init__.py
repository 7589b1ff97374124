"""Weight sync: how the trainer's weights reach the rollout engine.

`WeightSync` is the seam for other placements. Today the two are always colocated.
"""

from typing import Protocol


class WeightSync(Protocol):
    """All ranks call these together. Asking twice for the same side does nothing."""

    def weights_changed(self) -> None:
        """The engine's copy is now out of date."""

    def to_engine(self) -> None:
        """Make the engine ready to generate with the trainer's latest weights."""

    def to_trainer(self) -> None:
        """Make the trainer's models ready to compute."""
