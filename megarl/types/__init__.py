"""The records that pass from rollout to training.

A `Group` is one prompt with its `Episode`s, and an episode is a score with one or more `Sequence`s.
Tokens stay on the rank that sampled them, their owner; all ranks know only summaries. A `Batch` is
what a data-parallel rank gets once sequences are sharded for training.
"""

from megarl.types.batches import (
    FIRST_STAGE,
    LAST_STAGE,
    LOSS_INPUT,
    MODEL_INPUTS,
    Batch,
    FieldSpec,
    RouteSpec,
    SequenceInfo,
)
from megarl.types.episodes import (
    DEFAULT_TASK,
    Episode,
    EpisodeOutline,
    EpisodeSummary,
    Group,
    Score,
    by_group,
    episodes_by_id,
    outlines_outside_batch,
)
from megarl.types.rollouts import CarriedGroup, Metrics, Rollout, Stream, StreamState, TaskProgress
from megarl.types.sequences import NOT_SAMPLED, EpisodeId, PlacedImage, Sequence

__all__ = [
    "DEFAULT_TASK",
    "FIRST_STAGE",
    "LAST_STAGE",
    "LOSS_INPUT",
    "MODEL_INPUTS",
    "NOT_SAMPLED",
    "Batch",
    "CarriedGroup",
    "Episode",
    "EpisodeId",
    "EpisodeOutline",
    "EpisodeSummary",
    "FieldSpec",
    "Group",
    "Metrics",
    "PlacedImage",
    "Rollout",
    "RouteSpec",
    "Score",
    "Sequence",
    "SequenceInfo",
    "Stream",
    "StreamState",
    "TaskProgress",
    "by_group",
    "episodes_by_id",
    "outlines_outside_batch",
]
