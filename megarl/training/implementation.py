"""Defines what the trainer needs of a model, whether Megatron's layers or transformers' run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import torch
from megatron.core.transformer import TransformerConfig

from megarl.config import ActorConfig
from megarl.models.spec import ModelSpec
from megarl.models.traces import Trace
from megarl.training.experts import ExpertLoad
from megarl.training.lora import StartingPoint
from megarl.training.optimizer import Optimizer
from megarl.training.routing import Routers


class Box(NamedTuple):
    """Locates a view of this rank's optimizer state in one of the model's whole tensors."""

    kind: str  # "weight" for the master weights, or the name of one of Adam's moments
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    view: torch.Tensor


class Implementation(ABC):
    """Holds this rank's part of one model, with its weights loaded. See `model.implementation`.

    Attributes:
        shares_prefixes: whether it can compute a micro-batch that is a prefix tree.
        config: what Megatron's schedule and data parallel read.
        chunks: this rank's pipeline stages, each with the methods of a `ModelChunk`.
    """

    shares_prefixes: ClassVar[bool] = True
    config: TransformerConfig
    chunks: list[Any]
    adapters: StartingPoint | None = None
    experts: ExpertLoad | None = None
    routers: Routers | None = None

    @abstractmethod
    def __init__(self, spec: ModelSpec, actor: ActorConfig, dtype: torch.dtype, seed: int) -> None:
        """Build the model and load its weights. `seed` initialises LoRA adapters."""

    @abstractmethod
    def stream(
        self,
        select: Callable[[torch.Tensor], torch.Tensor] = torch.detach,
        dtype: torch.dtype | None = None,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield every tensor of the model on every rank, as `weights.stream_weights` describes."""

    @abstractmethod
    def state_boxes(self, optimizer: Optimizer, with_copies: bool) -> Iterator[Box]:
        """Yield this rank's slices of the master weights and of Adam's moments.

        Args:
            with_copies: includes the tensors that another rank holds too, and is the one to save.
        """

    @abstractmethod
    def recording(self) -> AbstractContextManager[Trace]:
        """Record the hidden states after the embedding and after each layer, for all tokens."""
