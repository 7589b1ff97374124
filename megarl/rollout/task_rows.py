"""A group's id tells which task it belongs to, and which of that task's prompts it answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from megarl.data.store import Row
from megarl.envs.play import Play, Tally
from megarl.tasks.task import Task
from megarl.types import Episode, Group


@dataclass(frozen=True)
class TaskRow:
    """A task's row is the prompt that one group answers, with the task that it comes from."""

    task: Task
    tally: Tally
    position: int  # in the task's stream of prompts
    row: Row

    def new_episodes(self) -> list[Episode]:
        """Create a group's `n` new episodes, which hold only the prompt so far."""
        tokens = self.task.prompts.tokens(self.position)
        images = self.task.prompts.images(self.position)
        episodes = [Episode.from_prompt(tokens, images) for _ in range(self.task.sampling.n)]
        for episode in episodes:
            episode.fingerprint = self.task.environment.fingerprint
        return episodes

    def describe(self, group: Group) -> None:
        """Write into a group which task and row it answers. Checkpoints do not store that."""
        group.task = self.task.name
        group.row = self.row.number
        group.data = self.row.record

    def play(self, group: Group, index: int, wake: Callable[[], None]) -> Play:
        """Return the handle through which the environment plays one of a group's episodes."""
        episode = group.episodes[index]
        id = (group.id, index)
        return Play(id, episode, self.task, self.position, self.row, self.tally, wake)

    def find_images(self, group: Group) -> None:
        """Restore a resumed group's image paths, since checkpoints store only their digests."""
        sequences = [s for episode in group.episodes for s in episode.sequences if s.images]
        if not sequences:
            return
        sources = {image.digest: image.source for image in self.task.prompts.images(self.position)}
        for sequence in sequences:
            for number, image in enumerate(sequence.images):
                if not image.source:
                    source = sources[image.digest]
                    sequence.images[number] = replace(image, source=source, is_data=True)


class TaskRows:
    """Maps group id g to the prompt at position g // len(tasks) of the task tasks[g % len(tasks)].

    So with one task a group's id is its position, on which its samples' seeds depend.
    """

    def __init__(self, tasks: Sequence[Task], counts: Counter[str]) -> None:
        self.tasks = list(tasks)
        self.tallies = [Tally(counts) for _ in tasks]

    def task(self, group_id: int) -> Task:
        return self.tasks[group_id % len(self.tasks)]

    def read(self, group_id: int) -> TaskRow:
        position, number = divmod(group_id, len(self.tasks))
        task = self.tasks[number]
        return TaskRow(task, self.tallies[number], position, task.prompts.row(position))
