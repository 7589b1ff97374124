"""Wraps the built-in math reward, and declares that each row needs a usable label."""

from megarl.rewards.function import Outcome, Requirements
from megarl.rewards.transcript import Problem, Transcript
from megarl.tasks.math import compute_score, verl_rules
from megarl.tasks.math.labels import why_unfit


class MathReward:
    """This reward pays for a final answer that equals the row's label.

    It reads only the model's own words, since an environment may quote any answer.

    Args:
        strict: only a box, an <answer> tag or `####` gives an answer, and prose gives none.
        verl_scores: verl's rule for the row's `data_source` finds the answer and sets the score.
    """

    function = staticmethod(compute_score)

    def __init__(self, strict: bool = False, verl_scores: bool = False) -> None:
        self._strict = strict
        self._verl_scores = verl_scores
        self.description = Requirements(
            needs_label=True,
            why_unfit=why_unfit,
            check_source=verl_rules.check_source if verl_scores else None,
        )

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> list[Outcome]:
        return [self._score(problem, transcript.own_words) for transcript in transcripts]

    def _score(self, problem: Problem, response: str) -> Outcome:
        rule = verl_rules.compute_score if self._verl_scores else compute_score
        result = rule(problem.data_source, response, problem.ground_truth, None, self._strict)
        if isinstance(result, dict):
            return Outcome(result["score"], {"acc": result["acc"]}, passed=result["acc"] == 1)
        return Outcome(result, passed=result == 1)
