"""Reads a turn from left to right, so that it can be shown while it is being sampled.

What has been shown cannot be taken back. So reasoning counts as such only at the turn's start, and
text waits while it may yet turn out to be a mark, a stop string or half a character. A turn is read
by the same rules whether it streams or not.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from megarl.renderers import harmony
from megarl.renderers.reasoning import HARMONY
from megarl.renderers.template import Tools
from megarl.renderers.turns import Turn, TurnParser

_BROKEN = "\ufffd"  # what the first bytes of a character decode to


class IncrementalParser:
    """An incremental parser reads one turn. Each result of `add` is a prefix of `whole`'s.

    Args:
        context: The tokens before the turn.
        begun: The turn's first tokens, if the prompt has given them.
        tools: The schemas of the available tools. Without any, no calls are read.
        stops: The text ends before the first of these strings that the model samples.
        salt: Goes into the tool calls' ids.
        reads_reasoning: Otherwise the reasoning and its marks are a part of the text.
    """

    def __init__(
        self,
        parser: TurnParser,
        context: Sequence[int],
        begun: Sequence[int] = (),
        tools: Tools = None,
        stops: tuple[str, ...] = (),
        salt: int = 0,
        reads_reasoning: bool = True,
    ) -> None:
        self._parser = parser
        self._renderer = parser.renderer
        self._context_length = len(context)
        self._starts_in_reasoning = self._renderer.opens_reasoning(context)
        self._begun = list(begun)
        self._begun_characters = len(parser.text(begun).rstrip(_BROKEN)) if begun else 0
        self._tools = tools
        self._call_markers = parser.call_markers if tools else ()
        self._stops = stops
        self._salt = salt
        self._reads_reasoning = reads_reasoning
        self._tokens = list(begun)  # those that `add` has been given
        self._text = ""  # of the first `_decoded` tokens
        self._decoded = 0
        self._decoded_before = 0

    def whole(self, tokens: Sequence[int]) -> tuple[Turn, str | None]:
        """Read a finished turn. Returns it, and the stop string that has ended it, if any."""
        text, stop = self._before_stop(self._parser.text([*self._begun, *tokens]))
        reasoning, answer = self._split(text)
        id_seed = (self._context_length, self._salt, text)
        turn = self._parser.parse_answer(reasoning, answer, self._tools, id_seed)
        shown = self._before_calls(answer)
        if not turn.content.startswith(shown):  # some tool parsers drop the text before a call
            turn = replace(turn, content=shown)
        return turn, stop

    def add(self, tokens: Sequence[int]) -> Turn:
        """Take a turn's next tokens, and return the reasoning and text that are now certain."""
        self._tokens += tokens
        self._decode_more()
        text, _ = self._before_stop(self._text)
        text = _without_start_of(self._stops, text)
        marks = (*self._renderer.reasoning, harmony.BODY, *self._call_markers)
        text = _without_start_of((*marks, *self._renderer.control), text)
        reasoning, answer = self._split(text)
        return Turn(self._before_calls(answer), self._renderer.without_control(reasoning))

    def _decode_more(self) -> None:
        tokens = self._tokens
        end = len(tokens)
        while end > self._decoded and self._renderer.may_join_next(tokens[end - 1]):
            end -= 1
        # Some tokenizers drop a text's first space, so a few earlier tokens go along.
        old = self._parser.text(tokens[self._decoded_before : self._decoded])
        new = self._parser.text(tokens[self._decoded_before : end])[len(old) :]
        if new and not new.endswith(_BROKEN):
            self._text += new
            self._decoded_before = self._decoded
            self._decoded = end

    def _before_stop(self, text: str) -> tuple[str, str | None]:
        places = [(text.find(stop, self._begun_characters), stop) for stop in self._stops]
        place, stop = min((each for each in places if each[0] >= 0), default=(len(text), None))
        return text[:place], stop

    def _split(self, text: str) -> tuple[str, str]:
        """Split a turn's text into the reasoning at its start, and the rest."""
        if not self._reads_reasoning:
            return "", text
        marks = self._renderer.reasoning
        thoughts = []
        is_open = self._starts_in_reasoning
        while is_open or text.lstrip().startswith(marks.open):
            thought, _, rest = text.lstrip().removeprefix(marks.open).partition(marks.close)
            thoughts.append(thought.strip())
            text = rest.lstrip()
            is_open = False
        return "\n\n".join(filter(None, thoughts)), text

    def _before_calls(self, answer: str) -> str:
        """Return the start of an answer that is plain text, whatever may follow it."""
        for marker in self._call_markers:
            answer = answer[: answer.index(marker)] if marker in answer else answer
        if self._renderer.reasoning == HARMONY:
            answer = harmony.text_so_far(answer)
        return self._renderer.without_control(answer.rstrip())


def _without_start_of(strings: tuple[str, ...], text: str) -> str:
    """Cut off the end of a text if more characters could make it one of the strings."""
    starts, longest = _starts_of(strings)
    for length in range(min(longest, len(text)), 0, -1):
        if text[-length:] in starts:
            return text[:-length]
    return text


@functools.lru_cache(32)
def _starts_of(strings: tuple[str, ...]) -> tuple[frozenset[str], int]:
    starts = frozenset(string[:end] for string in strings for end in range(1, len(string)))
    return starts, max(map(len, starts), default=0)
