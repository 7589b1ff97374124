"""Supervised fine-tuning on the assistant's turns of each row. No engine is started."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.config import ActorConfig
from megarl.data.demonstrations import sequences_of
from megarl.data.prompts import Prompts
from megarl.distributed.world import World
from megarl.formulas.advantages import Advantages
from megarl.formulas.losses import sft_loss
from megarl.learners.base import Learner
from megarl.observability import metrics
from megarl.policy import Policy
from megarl.renderers.chat import Renderer
from megarl.types import (
    Episode,
    EpisodeId,
    EpisodeSummary,
    Group,
    Metrics,
    Rollout,
    Score,
    StreamState,
)

_VALIDATION_ROWS_PER_RANK = 256  # at once, which bounds memory


@dataclass
class DemonstrationStream:
    """Gives rows the form of a rollout, with one episode in each group."""

    rows: Prompts
    renderer: Renderer
    world: World
    batch_size: int
    cursor: int = 0

    def next_batch(self) -> Rollout:
        self.cursor += self.batch_size
        return self.read(self.rows, range(self.cursor - self.batch_size, self.cursor))

    def read(self, rows: Prompts, positions: range) -> Rollout:
        """Each rank tokenizes its share of the rows."""
        rank, groups, summaries = self.world.rank, [], []
        for position in positions[rank :: self.world.size]:
            episode = Episode(sequences_of(rows.row(position), self.renderer), "stop", Score(0.0))
            for sequence in episode.sequences:
                sequence.episode_id = position, 0
            groups.append(Group(position, [episode]))
            summaries.append(EpisodeSummary.of((position, 0), episode, rank, version=0))
        gathered = [summary for part in self.world.all_gather(summaries) for summary in part]
        return Rollout(0, sorted(gathered, key=lambda s: s.id), groups, has_logprobs=False)

    def snapshot(self) -> tuple[StreamState, dict[int, list[Group]]]:
        return StreamState(self.cursor, trained=self.cursor, dropped=0, parts=0, groups=[]), {}

    def restore(self, state: StreamState, read_part: Callable[[int], list[Group]]) -> None:
        self.cursor = state.cursor


class SupervisedFineTuning(Learner):
    stream: DemonstrationStream

    def __init__(
        self,
        policy: Policy,
        actor: ActorConfig,
        steps: int,
        stream: DemonstrationStream,
        validation: Prompts | None,
    ) -> None:
        super().__init__(policy, actor, steps)
        self.stream, self.validation = stream, validation

    def collect(self, version: int) -> Rollout:
        return self.stream.next_batch()

    def learn(self, rollout: Rollout, step: int) -> tuple[Advantages, Metrics]:
        results = self.update_actor(self.mini_batches(rollout), sft_loss, step)
        return Advantages.zeros(rollout.summaries), results | metrics.length_metrics(rollout)

    def evaluate(self, version: int) -> Metrics:
        if not (rows := self.validation):
            return {}
        size, summaries = _VALIDATION_ROWS_PER_RANK * self.policy.world.size, []
        losses: dict[EpisodeId, float] = {}
        with self.timed("testing"):
            for first in range(0, len(rows), size):
                part = self.stream.read(rows, range(first, min(first + size, len(rows))))
                losses |= {id: -total for id, total in self.logprob_sums(self.policy, part).items()}
                summaries += part.summaries
        return metrics.token_means("sft_loss", self.on_all_ranks(losses), summaries, rows)
