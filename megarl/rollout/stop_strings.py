"""Finds the strings of `rollout.stop` at the end of a turn.

vLLM sees one request at a time, so it would miss a string that an update splits in two.
"""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int], bool], str]  # from tokens, and whether to skip special ones
_SPARE_TOKENS = 8  # some ids have no text


class StopStrings:
    """Watches a request's latest tokens for stop strings, also across a weight update."""

    def __init__(self, strings: tuple[str, ...], so_far: list[int]) -> None:
        self._strings = strings
        self._window = max(len(s.encode(errors="replace")) for s in strings) + _SPARE_TOKENS
        self._tail = so_far[-self._window :]

    def add(self, tokens: list[int]) -> None:
        self._tail = (self._tail + tokens)[-self._window :]

    def is_met(self, decode: Decode) -> bool:
        text = decode(self._tail, False)
        return any(string in text for string in self._strings)
