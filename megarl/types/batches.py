"""Defines sequences as the trainer sees them, once they are sharded over data-parallel ranks."""

from dataclasses import dataclass, field

import torch

from megarl.types.sequences import EpisodeId, PlacedImage, Sequence

# The pipeline stages that read per-token data.
FIRST_STAGE = "first"
LAST_STAGE = "last"


@dataclass(frozen=True)
class FieldSpec:
    """Says how one kind of per-token data is sent to the trainer, and which stages read it."""

    dtype: torch.dtype
    stages: tuple[str, ...]
    trained_only: bool  # it has a value for each trained token, not for each token


# Attributes of a Sequence that the model itself reads.
MODEL_INPUTS = {
    "tokens": FieldSpec(torch.int32, (FIRST_STAGE, LAST_STAGE), trained_only=False),
    "loss_mask": FieldSpec(torch.bool, (LAST_STAGE,), trained_only=False),
}
# Every entry of Sequence.fields. Values at masked tokens never travel, so no NaN passes a mask.
LOSS_INPUT = FieldSpec(torch.float32, (LAST_STAGE,), trained_only=True)


@dataclass(frozen=True)
class RouteSpec:
    """Says which part of `Sequence.routes` each rank of the pipeline reads.

    Attributes:
        columns: for each rank of the pipeline, its layers' places among all layers with experts.
        chosen: the number of experts that a token takes in a layer.
    """

    columns: list[list[int]]
    chosen: int


@dataclass(frozen=True)
class SequenceList:
    """Names some sequences that must reach the loss in one micro-batch, side by side and in order.

    They are an inner list that the caller passed, or the sequences of one episode.

    Attributes:
        owner_rank: the rank that passed them.
        first_index: the `index` of the first of them.
        lengths: what they add to the loss's `fields.lengths`. An inner list adds the trained
            tokens of each sequence, also where those are none. An episode adds their sum.
    """

    owner_rank: int
    first_index: int
    lengths: tuple[int, ...] = field(compare=False)


@dataclass(frozen=True)
class SequenceInfo:
    """Holds what every rank knows of a sequence in training: enough to balance and pack it."""

    owner_rank: int
    index: int  # among the sequences that its owner passed, with inner lists flattened
    length: int
    trained: int  # the number of tokens with a loss
    # How many first tokens it has in common with the one before it, in a prefix tree's walk.
    shared: int = field(default=0, compare=False)
    episode_id: EpisodeId | None = None
    stays_with: SequenceList | None = None
    images: tuple[PlacedImage, ...] = ()  # without their sources
    routed: int = 0  # the number of first tokens for which the engine's experts are sent

    @property
    def episode(self) -> EpisodeId:
        """Return the id of the episode that a sequence belongs to. It must come from a rollout."""
        assert self.episode_id is not None
        return self.episode_id


@dataclass
class Batch:
    """Holds one rank's view of sequences that are sharded over the data-parallel (DP) ranks.

    Attributes:
        shards: the sequences of each DP rank.
        total_tokens: the trained tokens on all ranks, a denominator of the loss.
        total_episodes: the episodes on all ranks, another denominator.
        episode_tokens: the trained tokens of each episode.
        inputs: the model's inputs by name: a tensor [length] for each sequence of `shard`. Only
            the pipeline stages that read an input have it.
        fields: the loss's inputs by name: a tensor [trained] for each sequence, on the last stage.
        routes: the engine's experts for each sequence, [routed, this rank's layers with experts,
            chosen]. It is empty if no sequence has any, or this rank has no such layer.
        walk: this rank's shard in the depth-first order of its prefix tree.
        image_sources: where to read each image, by its digest, on the first stage.
        image_features: the output of frozen vision towers, by the model's folder and the image's
            digest. It is kept on the host.
        own_sequences: those that this rank passed and that are computed, by their `index`.
    """

    shards: list[list[SequenceInfo]]
    dp_rank: int
    total_tokens: int
    total_episodes: int
    episode_tokens: dict[EpisodeId, int] = field(default_factory=dict)
    inputs: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    fields: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    routes: list[torch.Tensor] = field(default_factory=list)
    walk: list[SequenceInfo] = field(default_factory=list)
    image_sources: dict[str, str] = field(default_factory=dict)
    image_features: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)
    own_sequences: dict[int, Sequence] = field(default_factory=dict)

    @property
    def shard(self) -> list[SequenceInfo]:
        return self.shards[self.dp_rank]

    @property
    def is_last_stage(self) -> bool:
        return "loss_mask" in self.inputs
