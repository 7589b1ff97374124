"""Gives prompts and answers set lengths, so that a benchmark does not depend on the model."""

import math
import random
from dataclasses import dataclass, fields, replace

from megarl.data.stream import Prompts
from megarl.rollout.sampling import Sampling
from megarl.rollout.stop_strings import Decode
from megarl.tasks.task import Task
from megarl.types import Episode, EpisodeId
from megarl.utils.errors import UserError


@dataclass(frozen=True)
class ForcedLengths(Sampling):
    """Sampling in which each turn runs to a length that is drawn from a log-normal distribution."""

    median: float = 0.0
    sigma: float = 0.0

    def _left_in_turn(self, id: EpisodeId, episode: Episode) -> int:
        rng = random.Random(repr((self.seed, id)))
        so_far = len(episode.sequence.last_turn)
        turn = episode.turns if so_far else episode.turns + 1
        lengths = [rng.lognormvariate(math.log(self.median), self.sigma) for _ in range(turn)]
        return max(1, round(lengths[-1])) - so_far

    def remaining(self, id: EpisodeId, episode: Episode) -> int:
        return min(self._left_in_turn(id, episode), super().remaining(id, episode))

    def has_ended_turn(self, id: EpisodeId, episode: Episode, decode: Decode) -> bool:
        return self._left_in_turn(id, episode) <= 0


@dataclass(frozen=True)
class Workload:
    """Holds the prompt and answer lengths that `megarl bench` forces. None forces nothing."""

    prompt_tokens: int | None = None
    median_length: int | None = None
    sigma: float = 1.0

    def shape(self, task: Task) -> Task:
        """Return a copy of a task whose prompts and answers have the benchmark's lengths."""
        if self.prompt_tokens:
            task = replace(task, prompts=_last_tokens(task.prompts, self.prompt_tokens))
        if self.median_length:
            plain = replace(task.sampling, stop_ids=(), stop=())
            settings = {field.name: getattr(plain, field.name) for field in fields(plain)}
            forced = ForcedLengths(**settings, median=self.median_length, sigma=self.sigma)
            task = replace(task, sampling=forced)
        return task


def _last_tokens(prompts: Prompts, length: int) -> Prompts:
    """Truncate each prompt to its last `length` tokens, since all begin with the same template."""
    if prompts.all_rows.has_images:
        raise UserError("--prompt-tokens would cut the rows' images")
    lengths = prompts.lengths.clip(max=length)
    return replace(prompts, limit=length, truncation="left", lengths=lengths)
