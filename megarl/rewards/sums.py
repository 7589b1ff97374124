"""Several reward functions are combined into one by a weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass

from megarl.rewards.function import Outcome, Outcomes, Requirements, RewardFunction
from megarl.rewards.transcript import Problem, Transcript
from megarl.utils.user_code import all_of, then


@dataclass
class Term:
    """A term is one reward function in a weighted sum. Its raw score is the metric `name`."""

    name: str
    function: RewardFunction
    weight: float


class WeightedSum:
    """Adds up weighted reward functions. As in TRL, one that does not apply to a sample is skipped.

    If any term fails on a sample, the sample has no score.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms
        needs = [term.function.description for term in terms]
        self.description = Requirements(
            takes_groups=any(each.takes_groups for each in needs),
            needs_label=any(each.needs_label for each in needs),
            why_unfit=next((each.why_unfit for each in needs if each.why_unfit), None),
            check_source=next((each.check_source for each in needs if each.check_source), None),
            passes_columns=any(each.passes_columns for each in needs),
            named_columns=frozenset(name for each in needs for name in each.named_columns),
            required_columns=tuple(pair for each in needs for pair in each.required_columns),
            names_judge=any(each.names_judge for each in needs),
            needs_judge=next((each.needs_judge for each in needs if each.needs_judge), None),
        )

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> Outcomes:
        by_term = all_of([term.function(problem, transcripts) for term in self._terms])
        outcomes: Outcomes = then(by_term, self._add_all)
        return outcomes

    def _add_all(self, by_term: list[list[Outcome]]) -> list[Outcome]:
        return [self._add(parts) for parts in zip(*by_term, strict=True)]

    def _add(self, parts: Sequence[Outcome]) -> Outcome:
        """Combine the results that several weighted reward functions gave one sample."""
        total = Outcome()
        term_names = {term.name for term in self._terms}
        for term, part in zip(self._terms, parts, strict=True):
            if part.failure is not None:
                return Outcome(failure=f"{term.name}: {part.failure}")
            for name, value in part.extras.items():
                is_taken = name in total.extras or name in term_names
                total.extras[f"{term.name}/{name}" if is_taken else name] = value
            total.texts |= {f"{term.name}/{name}": text for name, text in part.texts.items()}
            if part.score is not None:
                total.extras[term.name] = part.score
                total.score = (total.score or 0.0) + term.weight * part.score
            if total.passed is None:
                total.passed = part.passed
        return total
