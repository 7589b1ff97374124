"""Defines a sequence of tokens, as the engine samples it and the trainer reads it."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

NOT_SAMPLED = -1  # the policy version of a token that a prompt or an environment supplied
EpisodeId = tuple[int, int]  # the group's id, and the episode's index in the group


@dataclass(frozen=True)
class PlacedImage:
    """Identifies an image, and the run of a sequence's tokens that stands for it."""

    start: int
    length: int
    grid: tuple[int, int]  # the rows and columns of its tokens (Qwen) or of its tiles (SmolVLM)
    digest: str  # of its bytes
    source: str = field(default="", compare=False, repr=False)  # see images.py
    is_data: bool = field(default=False, compare=False)  # the prompt's row has it


@dataclass
class Sequence:
    """Holds tokens that go through the model together, and says which of them are trained.

    Attributes:
        tokens: token ids, [length].
        loss_mask: 1 on the tokens to train, else 0, [length]. The first token cannot be trained.
        fields: inputs of the loss by name, each a number or one number for each token.
        logprobs: the engine's log-prob of each sampled token, else 0, [length].
        versions: the policy version that sampled each token, else -1, [length].
        routes: the engine's experts for the first tokens, [tokens, layers, chosen], or None.
        images: those that the tokens show, in their order.
    """

    tokens: list[int]
    loss_mask: list[int]
    fields: dict[str, Any] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    episode_id: EpisodeId | None = field(default=None, compare=False, repr=False)
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)
    images: list[PlacedImage] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if len(self.logprobs) == 0:
            self.logprobs = [0.0] * len(self.tokens)
        if len(self.versions) == 0:
            self.versions = [NOT_SAMPLED] * len(self.tokens)

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> None:
        """Append sampled tokens, or with `NOT_SAMPLED` an observation, which the loss masks out."""
        self.tokens += tokens
        self.logprobs += logprobs
        self.versions += [version] * len(tokens)
        self.loss_mask += [0 if version == NOT_SAMPLED else 1] * len(tokens)

    def head(self, length: int) -> "Sequence":
        """Return a copy of a sampled sequence that ends after `length` tokens, past its images."""
        return Sequence(
            self.tokens[:length],
            self.loss_mask[:length],
            logprobs=self.logprobs[:length],
            versions=self.versions[:length],
            routes=None if self.routes is None else self.routes[:length],
            images=self.images,
        )

    @property
    def prompt_length(self) -> int:
        """Return the number of tokens before the first trained one."""
        return self.loss_mask.index(1) if 1 in self.loss_mask else len(self.tokens)

    @property
    def last_turn(self) -> list[int]:
        """Return the tokens sampled since the prompt, or since the latest observation."""
        mask_from_end = [*reversed(self.loss_mask), 0]
        sampled = mask_from_end.index(0)
        return self.tokens[len(self.tokens) - sampled :]

    @property
    def turn_spans(self) -> list[tuple[int, int]]:
        """Return the start and end position of each run of trained tokens: the model's turns."""
        padded = itertools.pairwise([0, *self.loss_mask, 0])
        edges = [position for position, (a, b) in enumerate(padded) if a != b]
        return list(zip(edges[::2], edges[1::2], strict=True))
