"""Turns text into token ids and back, and knows which tokens mark turns and roles."""

import re
import string
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from megarl.renderers import harmony, pictures, reasoning

_BYTES = 256
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SENTENCEPIECE_SPACE = "\u2581"  # such tokenizers read it as a space, also in training


class Vocabulary:
    """A vocabulary wraps a model's tokenizer, and tells its special tokens from plain text.

    Attributes:
        added: The tokenizer's added tokens, with their ids.
        control: Those of them that mark turns and roles, and so must not come from a text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.added: dict[str, int] = {token.content: id for id, token in added}
        self.control: dict[str, int] = {
            token.content: id
            for id, token in added
            if token.special and token.content not in reasoning.TAGS
        }
        self._control_ids = frozenset(self.control.values())
        self._size = len(tokenizer)
        self._checked_characters = {pictures.MARK, _SENTENCEPIECE_SPACE}
        if self._size < _BYTES:
            # A character-level research model has a small alphabet by design, and the JSON of
            # tools alone would rule it out.
            self._checked_characters.update(string.punctuation)

    def encode(self, rendered: list[str]) -> list[list[int]]:
        """Return the token ids of each text, with a BOS only if no chat template writes one."""
        adds_bos = not self.tokenizer.chat_template
        return list(self.tokenizer(rendered, add_special_tokens=adds_bos)["input_ids"])

    def decode(self, tokens: Sequence[int], skip_special: bool = True) -> str:
        """Return the text of token ids. Tags such as <think> stay, even if they are special."""
        # A model's vocabulary may be padded beyond its tokenizer's, and such ids do get sampled.
        known = [token for token in tokens if token < self._size]
        if not skip_special:
            return str(self.tokenizer.decode(known))
        # Without a line break, gpt-oss's header "final" and its answer "-5" would read as one word.
        header_end = self.control.get(harmony.BODY)
        shown = [token for token in known if token == header_end or token not in self._control_ids]
        text = str(self.tokenizer.decode(shown))
        return text if header_end is None else text.replace(harmony.BODY, "\n")

    def may_join_next(self, token: int) -> bool:
        """Tell whether the tokens that follow a token can still change its text.

        SentencePiece decodes a run of byte tokens such as <0xC3> together, and replaces all of
        them if one is no valid UTF-8. An id without a text does not end such a run.
        """
        name = self.tokenizer.convert_ids_to_tokens(token) if token < self._size else None
        return name is None or bool(_BYTE_TOKEN.fullmatch(name))

    def split_at_added(self, text: str) -> list[str]:
        """Split a text at added tokens: plain text at even indices, the tokens at odd ones."""
        return self._added_pattern.split(text)

    def added_in(self, text: str) -> list[str]:
        """Return the added tokens that stand in a text, but for those that are only whitespace."""
        return [token for token in self.split_at_added(text)[1::2] if token.strip()]

    def without_control(self, text: str) -> str:
        """Remove from a text the special tokens that mark turns and roles."""
        return "".join(piece for piece in self.split_at_added(text) if piece not in self.control)

    def lost_character(self, text: str) -> str | None:
        """Return a visible character of a text that the tokenizer drops or reads as unknown."""
        for character in sorted(set(text) - self._checked_characters):
            if character.isprintable() and not self.survives(character):
                return character
            self._checked_characters.add(character)
        return None

    def survives(self, text: str) -> bool:
        """Return whether a text's tokens decode to the same words, up to case and Unicode form."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return _words(self.decode(tokens, skip_special=False)) == _words(text)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.added, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().split()
