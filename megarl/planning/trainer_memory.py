"""Estimates the trainer's memory on one rank by formulas, which answer at once for any layout."""

from typing import NamedTuple


class TrainerMemory(NamedTuple):
    """Holds the bytes that one rank's Megatron models need.

    Attributes:
        weights: the actor's.
        state: gradients, the optimizer's state and the other models' weights, on the device.
        working: activations and logits, at the peak of an update.
        always_on_host: the optimizer's state under `actor.optimizer_offload`.
        offloaded: what `actor.offload` moves to the host during a rollout.
    """

    weights: float
    state: float
    working: float
    always_on_host: float
    offloaded: float
