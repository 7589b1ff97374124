"""Averages episodes' scores into metrics, with one rule for episodes that have no final score.

An episode that a limit cut off is a miss: it has not passed, and it counts with its rewards so
far, but never above the lowest final score. A failure is a miss in validation, so that two
validations count the same rows. In training it is left out, so that a dead grader does not look
like a hard task. An episode that no reward applies to is left out. All of these are counted.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from megarl.types import EpisodeSummary, Metrics, Score, by_group
from megarl.utils.errors import SharedUserError

_COUNTS = ("failures", "unscored")  # our own names, beside those of a reward's further numbers
_MOST_GROUPS_WITHOUT_SCORE = 16


@dataclass
class _Counted:
    """Holds the score and the extra metrics with which one episode enters the averages."""

    value: float
    extras: dict[str, float]


def of_training(episodes: Sequence[EpisodeSummary]) -> Metrics:
    """Return `critic/score/*` and `reward/*`. Without any final score there is only a count."""
    scores = _judged(episodes)
    if not scores:
        return {}
    metrics: Metrics = {"reward/unscored": sum(score.value is None for score in scores)}
    kept = [score for score in scores if score.failure is None and _applies(score)]
    count = _counter(kept)
    if count is None:
        return metrics
    counted = [count(score) for score in kept]
    values = [each.value for each in counted]
    metrics["critic/score/mean"] = statistics.fmean(values)
    metrics["critic/score/max"] = max(values)
    metrics["critic/score/min"] = min(values)
    for name, mean in _means(each.extras for each in counted).items():
        metrics[f"reward/extra/{name}" if name in _COUNTS else f"reward/{name}"] = mean
    return metrics


def of_validation(source: str, episodes: Sequence[EpisodeSummary]) -> Metrics:
    """Return one data source's `val-core/*` and `val-aux/*`, each a mean over the same prompts."""
    scores = _judged(episodes)
    if not scores:
        return {}
    metrics: Metrics = {
        f"val-aux/{source}/failures": count_failures(episodes),
        f"val-aux/{source}/unscored": sum(score.value is None for score in scores),
    }
    n = len(by_group(episodes)[0])
    means = mean_of_each_prompt(episodes)
    if means:
        metrics[f"val-core/{source}/reward/mean@{n}"] = statistics.fmean(means.values())
    passes = passes_of_each_prompt(episodes)
    if passes:
        metrics[f"val-core/{source}/reward/pass@{n}"] = statistics.fmean(map(any, passes.values()))
    prompts = _counted_prompts(episodes).values()
    extras = _means(_means(each.extras for each in samples) for samples in prompts)
    return metrics | {f"val-aux/{source}/{name}/mean@{n}": mean for name, mean in extras.items()}


def mean_of_each_prompt(episodes: Sequence[EpisodeSummary]) -> dict[int, float]:
    """Return each validation group's mean score by its id, or nothing if no score is final."""
    prompts = _counted_prompts(episodes)
    return {group: statistics.fmean(each.value for each in own) for group, own in prompts.items()}


def passes_of_each_prompt(episodes: Sequence[EpisodeSummary]) -> dict[int, list[bool]]:
    """Return whether each sample has passed, for each validation group by its id."""
    prompts = _scores_by_prompt(episodes)
    scores = [score for own in prompts.values() for score in own]
    # A cut episode has not passed. Failures alone say nothing about the model.
    if all(score.value is None and score.failure is not None for score in scores):
        return {}
    return {
        group: [score.value is not None and _has_passed(score) for score in own]
        for group, own in prompts.items()
    }


def _scores_by_prompt(episodes: Sequence[EpisodeSummary]) -> dict[int, list[Score]]:
    """Return each group's scores and misses by its id, less those that no reward applies to."""
    prompts = {own[0].group: list(filter(_applies, _judged(own))) for own in by_group(episodes)}
    return {group: scores for group, scores in prompts.items() if scores}


def _counted_prompts(episodes: Sequence[EpisodeSummary]) -> dict[int, list[_Counted]]:
    prompts = _scores_by_prompt(episodes)
    count = _counter([score for own in prompts.values() for score in own])
    return {group: list(map(count, own)) for group, own in prompts.items()} if count else {}


def count_failures(episodes: Iterable[EpisodeSummary]) -> int:
    """Count the episodes whose reward, environment or agent failed."""
    return sum(score.failure is not None for score in _judged(episodes))


class ScoreCheck:
    """This check ends a run in which a task's reward has applied to no sample at all.

    A function that returns None or NaN says that it does not apply. If it always does so, nothing
    is ever learned. All ranks call `add` together, with the same summaries.

    Args:
        keys: the config key of each task's reward, by the task's name.
    """

    def __init__(self, keys: dict[str, str]) -> None:
        self._keys = keys
        self._groups = dict.fromkeys(keys, 0)  # of the tasks that still wait for a score

    def add(self, episodes: Sequence[EpisodeSummary], is_last: bool) -> None:
        """Check a batch for tasks whose reward has never applied to a sample, and raise if need be.

        `is_last` says that no more batches will come, so that a few groups must decide.
        """
        for task in list(self._groups):
            own = [episode for episode in episodes if episode.task == task]
            scores = _judged(own)
            if any(score.value is not None for score in scores):
                del self._groups[task]
                continue
            self._groups[task] += len({e.group for e in own if e.score and not _applies(e.score)})
            if self._groups[task] >= (1 if is_last else _MOST_GROUPS_WITHOUT_SCORE):
                raise SharedUserError(
                    f"{self._keys[task]} has given no score: it returned None or NaN for the "
                    f"samples of all {self._groups[task]} prompts so far, which means that it does "
                    "not apply to them. Check the function, and the columns that it reads."
                )


def _judged(episodes: Iterable[EpisodeSummary]) -> list[Score]:
    """Return the episodes' scores, leaving out the episodes of tasks that have no reward."""
    scores = (episode.score for episode in episodes if episode.score is not None)
    return [s for s in scores if s.value is not None or _is_miss(s) or not s.applies]


def _is_miss(score: Score) -> bool:
    return score.value is None and (score.failure is not None or score.is_cut)


def _applies(score: Score) -> bool:
    return score.value is not None or _is_miss(score)


def _has_passed(score: Score) -> bool:
    """Tell whether an episode passed: by `acc`, else the reward's verdict, else score >= 1."""
    if "acc" in score.extras:
        return score.extras["acc"] >= 1
    if score.passed is not None:
        return score.passed
    return score.value is not None and score.value >= 1


def _counter(scores: Sequence[Score]) -> Callable[[Score], _Counted] | None:
    """Return a function that gives each episode's value in the score metrics, misses included.

    The result is None if no episode has a final score.
    """
    final = [score for score in scores if score.value is not None]
    if not final:
        return None
    lowest = min(score.value for score in final if score.value is not None)
    # A number that a miss did not report counts as 0, or as its lowest value if that is negative.
    missed: dict[str, float] = {}
    for score in final:
        for name, value in score.extras.items():
            missed[name] = min(missed.get(name, 0.0), value)

    def count(score: Score) -> _Counted:
        if score.value is None:
            return _Counted(min(score.so_far, lowest), missed | score.extras)
        return _Counted(score.value, score.extras)

    return count


def _means(records: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each name over the records that have it."""
    columns: dict[str, list[float]] = {}
    for record in records:
        for name, value in record.items():
            columns.setdefault(name, []).append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}
