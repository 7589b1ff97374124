"""Looks among a marked step's episodes for what may have made it unusual."""

from collections import Counter
from dataclasses import dataclass

from megarl.record.episodes import Row
from megarl.record.unusual import Mark


@dataclass(frozen=True)
class Cause:
    """A cause is a sentence about a mark, and the episode that it names, if any."""

    text: str
    episode: Row | None = None


def name_of(episode: Row) -> str:
    return f"task {episode['task']}, row {episode['row']}, sample {episode['sample']}"


def cause_of(mark: Mark, episodes: list[Row]) -> Cause | None:
    """Name the episode or the task behind a mark, as far as its step's episodes show one."""
    in_batch = [episode for episode in episodes if episode["in_batch"]]
    if mark.signal in ("failures", "crash"):
        return _failures(episodes)
    if mark.signal == "reward":
        return _extreme_score(mark, in_batch)
    if mark.signal == "gradient norm":
        return _largest_advantage(in_batch)
    if mark.signal == "mismatch":
        return Cause(
            "engine and trainer gave the same tokens other probabilities, as they do when the "
            "engine has other weights"
        )
    return None


def _failures(episodes: list[Row]) -> Cause | None:
    """Name the task with the most failures among some episodes, and their commonest reason."""
    failed = [episode for episode in episodes if episode["failure"] is not None]
    if not failed:
        return None
    ((task, count),) = Counter(episode["task"] for episode in failed).most_common(1)
    own = [episode for episode in failed if episode["task"] == task]
    ((reason, _),) = Counter(map(reason_of, own)).most_common(1)
    example = next(episode for episode in own if reason_of(episode) == reason)
    total = sum(episode["task"] == task for episode in episodes)
    text = f"{count} of {total} episodes of task {task} failed, as in row {example['row']}"
    return Cause(f"{text}: {reason}", example)


def reason_of(episode: Row) -> str:
    """Return the last line of an episode's failure, which in a traceback is the exception."""
    return str(episode["failure"]).strip().rpartition("\n")[2]


def _extreme_score(mark: Mark, episodes: list[Row]) -> Cause | None:
    scored = [episode for episode in episodes if episode["score"] is not None]
    if not scored:
        return None
    sign = 1 if mark.value > mark.usual else -1
    extreme = max(scored, key=lambda episode: sign * episode["score"])
    text = f"{name_of(extreme)} scored {extreme['score']:.3g}"
    others = [sign * episode["score"] for episode in _of_other_rows(scored, extreme)]
    if not others:
        return Cause(text, extreme)
    lead = sign * extreme["score"] - max(others)
    if mark.metric.endswith("/mean") and lead < abs(mark.value - mark.usual):
        return None  # the whole batch has moved
    side = "above" if sign > 0 else "below"
    return Cause(f"{text}, and no other row {side} {sign * max(others):.3g}", extreme)


def _largest_advantage(episodes: list[Row]) -> Cause | None:
    known = [episode for episode in episodes if episode["advantage"] is not None]
    if not any(episode["advantage"] for episode in known):
        return None
    largest = max(known, key=lambda episode: abs(episode["advantage"]))
    others = [abs(episode["advantage"]) for episode in _of_other_rows(known, largest)]
    if not others or abs(largest["advantage"]) < 2 * max(others):  # only a replay can tell
        return None
    text = f"{name_of(largest)} has the advantage {largest['advantage']:.3g}"
    return Cause(f"{text}, and no other row one beyond {max(others):.3g}", largest)


def _of_other_rows(episodes: list[Row], own: Row) -> list[Row]:
    return [e for e in episodes if (e["task"], e["row"]) != (own["task"], own["row"])]
