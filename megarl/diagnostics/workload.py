"""Prompts and answers of set lengths, so that a benchmark does not depend on the model."""

import math
import random
from dataclasses import asdict, dataclass, replace

from megarl.builder import Builder
from megarl.data.prompts import Prompts
from megarl.data.rows import TRAIN
from megarl.rollout.sampling import Sampling
from megarl.types import Episode, EpisodeId
from megarl.utils.errors import UserError


@dataclass(frozen=True)
class ForcedLengths(Sampling):
    """Each turn runs to a length of its own, drawn from a log-normal distribution."""

    median: float = 0.0
    sigma: float = 0.0

    def _left_in_turn(self, id: EpisodeId, episode: Episode) -> int:
        rng, so_far = random.Random(repr((self.seed, id))), len(episode.sequence.last_turn)
        turn = episode.turns + (not so_far)
        lengths = [rng.lognormvariate(math.log(self.median), self.sigma) for _ in range(turn)]
        return max(1, round(lengths[-1])) - so_far

    def remaining(self, id: EpisodeId, episode: Episode) -> int:
        return min(self._left_in_turn(id, episode), super().remaining(id, episode))

    def has_ended_turn(self, id: EpisodeId, episode: Episode) -> bool:
        return self._left_in_turn(id, episode) <= 0


class CutPrompts(Prompts):
    """The last `length` tokens of each prompt, since the first are the same template in all."""

    def __init__(self, prompts: Prompts, length: int) -> None:
        vars(self).update(vars(prompts))
        self.longest = min(length, prompts.longest)

    def tokens(self, position: int) -> list[int]:
        return super().tokens(position)[-self.longest :]


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int | None = None
    median_length: int | None = None
    sigma: float = 1.0

    def shape(self, builder: Builder) -> None:
        """Replace the prepared builder's prompts and sampling."""
        if not builder.algorithm.generates and self != Workload():
            raise UserError("sft trains on its rows as they are. Drop the options on lengths.")
        if self.prompt_tokens:
            builder.data[TRAIN] = CutPrompts(builder.data[TRAIN], self.prompt_tokens)
        if self.median_length:
            settings = asdict(replace(builder.sampling, stop_ids=()))
            builder.sampling = ForcedLengths(
                **settings, median=self.median_length, sigma=self.sigma
            )
