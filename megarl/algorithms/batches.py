"""Reads a step's groups from SFT or DPO rows, and splits groups into mini-batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from megarl.distributed.world import World
from megarl.types import Episode, EpisodeId, EpisodeSummary, Group, Rollout, Sequence, by_group

if TYPE_CHECKING:
    from megarl.tasks.task import Task

K = TypeVar("K")
V = TypeVar("V")
EpisodesOfRow = Callable[["Task", int], list[Episode]]

_VALIDATION_ROWS_PER_RANK = 256  # at once, which bounds memory


def read_groups(
    tasks: "list[Task]", group_ids: list[int], world: World, episodes_of: EpisodesOfRow
) -> Rollout:
    """Tokenize rows that hold their own answers, and give them the form of a rollout.

    All ranks call this together, and each owns an equal share of the groups.

    Args:
        tasks: group g is the row at position g // len(tasks) of the task g % len(tasks).
        group_ids: the groups to read.
        world: all ranks.
        episodes_of: makes a group's episodes from a task and a position in its rows.
    """
    groups = []
    summaries = []
    for group_id in group_ids[world.rank :: world.size]:
        task = tasks[group_id % len(tasks)]
        position = group_id // len(tasks)
        row = task.prompts.row(position)
        episodes = episodes_of(task, position)
        groups.append(Group(group_id, episodes, row.number, task.name, row.record))
        for index, episode in enumerate(episodes):
            for sequence in episode.sequences:
                sequence.episode_id = (group_id, index)
            summary = EpisodeSummary.of((group_id, index), episode, world.rank, 0, task.name)
            summaries.append(summary)
    gathered = [summary for part in world.all_gather(summaries) for summary in part]
    gathered.sort(key=lambda summary: summary.id)
    return Rollout(0, gathered, groups, has_logprobs=False)


def read_validation(task: "Task", world: World, episodes_of: EpisodesOfRow) -> Iterator[Rollout]:
    """Yield all of a task's SFT or DPO validation rows, in batches that fit in memory."""
    size = _VALIDATION_ROWS_PER_RANK * world.size
    positions = list(range(len(task.prompts)))
    for start in range(0, len(positions), size):
        yield read_groups([task], positions[start : start + size], world, episodes_of)


def source_finder(task: "Task") -> Callable[[EpisodeSummary], str]:
    """Make a function that gives the data source of one of a task's validation episodes."""
    return lambda summary: task.prompts.row(summary.group).data_source


def split_for_updates(
    summaries: list[EpisodeSummary], groups_per_update: int | None
) -> list[list[EpisodeSummary]]:
    """Split a step's episodes into mini-batches of whole groups, each with every task's share.

    The split comes before sharding, so the parallel layout cannot change the result. A task's
    groups keep their order. Without `groups_per_update` there is one mini-batch.
    """
    by_task = defaultdict(list)
    for group in by_group(summaries):
        by_task[group[0].task].append(group)
    # Each task's groups are spread at equal distances over the interval from 0 to 1.
    placed = [
        ((number + 0.5) / len(groups), group)
        for groups in by_task.values()
        for number, group in enumerate(groups)
    ]
    placed.sort(key=lambda pair: pair[0])
    size = groups_per_update or max(len(placed), 1)
    return [
        [summary for _, group in placed[start : start + size] for summary in group]
        for start in range(0, len(placed), size)
    ]


def owned_sequences(rollout: Rollout, ids: Iterable[EpisodeId]) -> list[Sequence]:
    """Return the token sequences of the given episodes, for the episodes that this rank holds."""
    episodes = [rollout.episodes[id] for id in ids if id in rollout.episodes]
    return [sequence for episode in episodes for sequence in episode.sequences]


def from_all_ranks(own: dict[K, V], world: World) -> dict[K, V]:
    """Merge every rank's dict into one, which all ranks get."""
    return {key: value for part in world.all_gather(own) for key, value in part.items()}
