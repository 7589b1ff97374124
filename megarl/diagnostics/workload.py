"""Prompts and answers of set lengths, so that a benchmark does not depend on the model."""

import math
import random
from dataclasses import asdict, dataclass, replace

from megarl.builder import Job
from megarl.data.prompts import Prompts
from megarl.rollout.sampling import Sampling
from megarl.types import Key, Sample


@dataclass(frozen=True)
class ForcedLengths(Sampling):
    """Each turn runs to a length of its own, drawn from a log-normal distribution."""

    median: float = 0.0
    sigma: float = 0.0

    def _left_in_turn(self, key: Key, sample: Sample) -> int:
        rng, so_far = random.Random(repr((self.seed, key))), len(sample.last_turn)
        turn = sample.turns + (not so_far)
        lengths = [rng.lognormvariate(math.log(self.median), self.sigma) for _ in range(turn)]
        return max(1, round(lengths[-1])) - so_far

    def remaining(self, key: Key, sample: Sample) -> int:
        return min(self._left_in_turn(key, sample), super().remaining(key, sample))

    def has_ended_turn(self, key: Key, sample: Sample) -> bool:
        return self._left_in_turn(key, sample) <= 0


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

    def shape(self, job: Job) -> Job:
        if self.prompt_tokens:
            job = replace(job, prompts=CutPrompts(job.prompts, self.prompt_tokens))
        if self.median_length:
            settings = asdict(replace(job.sampling, stop_ids=()))
            forced = ForcedLengths(**settings, median=self.median_length, sigma=self.sigma)
            job = replace(job, sampling=forced)
        return job
