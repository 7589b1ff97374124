"""Cuts a recorded sequence into the passages that the report shows, with their tokens' numbers."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megarl.observability.report.text import shortened
from megarl.record.tokens import TokenTrace, token_texts
from megarl.utils.errors import printable
from megarl.utils.secrets import hide_secrets

# The numbers by which tokens can be coloured. Each becomes an attribute `data-NAME` of a passage.
COLUMNS = {
    "weight": "weight",
    "advantage": "advantage",
    "entropy": "entropy",
    "trainer_logprob": "trainer log-prob",
    "engine_logprob": "engine log-prob",
    "mismatch": "trainer less engine",
    "version": "policy version",
}
_LONGEST_CONTEXT = 2000  # characters
_CONTEXT_PER_TOKEN = 8  # characters of observations for each trained token that may be shown


@dataclass
class Passage:
    """A passage is a stretch of one sequence.

    Attributes:
        kind: "prompt", "observation", "trained", or "gap" for a note on tokens that are left out.
        numbers: for trained tokens, their `lengths` in characters and their COLUMNS. Each is a
            number for each token with spaces between, or a single one if all are equal.
    """

    kind: str
    text: str
    numbers: dict[str, str] = field(default_factory=dict)


def passages(run: Path, trace: TokenTrace, limit: int) -> list[Passage]:
    """Return a sequence's passages, with at most `limit` trained tokens."""
    texts = _without_secrets(token_texts(run, trace.sequence.tokens))
    mask = trace.sequence.loss_mask
    columns = trace.columns()
    if "trainer_logprob" in columns and "engine_logprob" in columns:
        columns["mismatch"] = columns["trainer_logprob"] - columns["engine_logprob"]

    trained_before = np.cumsum(mask) - mask  # [length]
    is_kept = np.append(_kept_tokens(columns, limit), True)  # [trained_tokens + 1]
    # Context stays with the trained token after it.
    kinds = np.where(mask, "trained", np.where(trained_before, "observation", "prompt"))
    kinds = np.where(is_kept[trained_before], kinds, "gap")
    edges = [0, *(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1), len(kinds)]
    observations = sum(kinds[start] == "observation" for start in edges[:-1])
    observation_limit = min(_CONTEXT_PER_TOKEN * limit // max(observations, 1), _LONGEST_CONTEXT)

    found = []
    for start, end in itertools.pairwise(edges):
        kind = str(kinds[start])
        if kind == "gap":
            found.append(Passage(kind, f"{end - start:,} tokens left out"))
        elif kind == "trained":
            own = slice(trained_before[start], trained_before[start] + end - start)
            found.append(_trained(texts[start:end], {n: c[own] for n, c in columns.items()}))
        else:
            longest = _LONGEST_CONTEXT if kind == "prompt" else observation_limit
            found.append(Passage(kind, shortened("".join(texts[start:end]), longest)))
    return found


def _kept_tokens(columns: dict[str, np.ndarray], limit: int) -> np.ndarray:
    """Choose the start, the end and the most telling place of an answer, as [trained_tokens].

    That place is the largest weight if one stands out, or else the largest mismatch.
    """
    count = len(columns["version"])
    if count <= limit:
        return np.ones(count, bool)
    window = max(limit // 3, 1)
    peak = count // 2
    if "mismatch" in columns:
        peak = int(np.abs(columns["mismatch"]).argmax())
    if "weight" in columns:
        sizes = np.abs(columns["weight"])
        if not sizes.max() <= 2 * np.median(sizes):  # also if one is not a number
            peak = int(sizes.argmax())
    start = min(max(peak - window // 2, window), count - 2 * window)
    is_kept = np.zeros(count, bool)
    is_kept[:window] = True
    is_kept[start : start + window] = True
    is_kept[-window:] = True
    return is_kept


def _trained(texts: list[str], columns: dict[str, np.ndarray]) -> Passage:
    texts = [text if text.isprintable() else printable(text) for text in texts]
    numbers = {"lengths": " ".join(str(len(text)) for text in texts)}
    for name, values in columns.items():
        form = "d" if name == "version" else "z.3g"
        written = [format(value, form) for value in values.tolist()]
        numbers[name] = written[0] if len(set(written)) == 1 else " ".join(written)
    return Passage("trained", "".join(texts), numbers)


def _without_secrets(texts: list[str]) -> list[str]:
    """Hide the secrets in some tokens' texts. A placeholder stands at the first of its tokens."""
    whole = "".join(texts)
    hidden = hide_secrets(whole)
    if hidden == whole:
        return texts
    # A secret spans tokens. Narrow it down by cuts that do not change what is hidden.
    for eighths in (4, 3, 5, 2, 6, 1, 7):
        cut = len(texts) * eighths // 8
        halves = (texts[:cut], texts[cut:])
        if cut and "".join(hide_secrets("".join(half)) for half in halves) == hidden:
            return [text for half in halves for text in _without_secrets(half)]
    return [hidden] + [""] * (len(texts) - 1)
