"""Sequences as the trainer sees them, once they are sharded over the data-parallel ranks."""

from dataclasses import dataclass, field

import torch

from megarl.types.sequences import EpisodeId, PlacedImage

FIRST_STAGE, LAST_STAGE = "first", "last"  # of the pipeline


@dataclass(frozen=True)
class FieldSpec:
    """How one kind of per-token data is sent to the trainer, and which pipeline stages read it."""

    dtype: torch.dtype
    stages: tuple[str, ...] | None  # None is all
    trained_only: bool  # it has a value for each trained token, not for each token
    width: int = 1  # values for each of them


# Attributes of a Sequence that the model itself reads.
MODEL_INPUTS = {
    "tokens": FieldSpec(torch.int32, (FIRST_STAGE, LAST_STAGE), trained_only=False),
    "loss_mask": FieldSpec(torch.bool, (LAST_STAGE,), trained_only=False),
}
ROUTES = FieldSpec(torch.int16, None, trained_only=False)
# Every entry of Sequence.fields. Values at masked tokens never travel, so no NaN passes a mask.
LOSS_INPUT = FieldSpec(torch.float32, (LAST_STAGE,), trained_only=True)


@dataclass(frozen=True)
class SequenceInfo:
    """What every rank knows of a sequence in training: enough to balance and pack it."""

    owner_rank: int
    index: int  # in the list that its owner passed
    length: int
    trained: int  # the number of tokens with a loss
    # How many first tokens it has in common with the one before it, in a prefix tree's walk.
    shared: int = field(default=0, compare=False)
    episode_id: EpisodeId | None = None
    is_bound: bool = False  # it stays beside its episode's other sequences
    images: tuple[PlacedImage, ...] = ()  # without their sources

    @property
    def episode(self) -> EpisodeId:
        """For a sequence that is known to come from a rollout."""
        assert self.episode_id is not None
        return self.episode_id


@dataclass
class Batch:
    """Sequences sharded over the data-parallel (DP) ranks, as one rank sees them.

    `inputs` and `fields` hold a tensor for each sequence of `shard`, but only on the pipeline
    stages that read them.
    """

    shards: list[list[SequenceInfo]]  # of each DP rank
    dp_rank: int
    total_tokens: int  # the denominators of the loss, over all ranks
    total_episodes: int
    episode_tokens: dict[EpisodeId, int] = field(default_factory=dict)  # trained ones
    inputs: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # each [length]
    fields: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # each [trained]
    walk: list[SequenceInfo] = field(default_factory=list)  # of the shard's prefix tree
    image_sources: dict[str, str] = field(default_factory=dict)  # by digest, on the first stage
    # What frozen towers have made of them, by the model's folder and the digest. On the host.
    image_features: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)

    @property
    def shard(self) -> list[SequenceInfo]:
        return self.shards[self.dp_rank]

    @property
    def is_last_stage(self) -> bool:
        return "loss_mask" in self.inputs
