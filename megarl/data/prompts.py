"""The prompt stream: the prompt at position i is a function of the seed and i alone."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from megarl.config import Config
from megarl.data.store import Row, Rows
from megarl.utils.errors import UserError

_ROWS_PER_CALL = 1024


class Encoder(Protocol):
    def render(self, messages: list[dict[str, str]]) -> str: ...
    def encode(self, rendered: list[str]) -> list[list[int]]: ...


def _encode(rows: Sequence[Row], text: Encoder) -> list[list[int]]:
    rendered = []
    for row in rows:
        try:
            rendered.append(text.render(row.messages))
        except Exception as error:  # a template may raise anything
            raise UserError(f"{row.where}: the chat template refuses it: {error}") from None
    return text.encode(rendered)


def measure(rows: Rows, text: Encoder, part: int = 0, parts: int = 1) -> np.ndarray:
    """The lengths in tokens of one of several equal runs of the rows."""
    numbers = range(len(rows) * part // parts, len(rows) * (part + 1) // parts)
    chunks = (numbers[i : i + _ROWS_PER_CALL] for i in range(0, len(numbers), _ROWS_PER_CALL))
    encoded = (tokens for chunk in chunks for tokens in _encode([rows[i] for i in chunk], text))
    return np.fromiter(map(len, encoded), np.int32)


class Prompts:
    """The rows that fit `limit` tokens, repeated without end, each epoch in an order of its own."""

    def __init__(
        self,
        key: str,
        rows: Rows,
        text: Encoder,
        limit: int,
        shuffle_seed: int | None,
        lengths: np.ndarray | None = None,
        may_drop: bool = True,
    ) -> None:
        self._rows, self._text, self._seed = rows, text, shuffle_seed
        self._order = functools.lru_cache(maxsize=4)(self._shuffled)
        lengths = measure(rows, text) if lengths is None else lengths
        self._kept = np.flatnonzero(lengths <= limit)
        self.too_long = len(rows) - len(self._kept)
        if self.too_long and not may_drop:
            first = int(np.argmax(lengths > limit))
            raise UserError(
                f"{rows[first].where}: the prompt has {lengths[first]} tokens, over the limit of "
                f"{limit}; so have {self.too_long} of {len(rows)} in {key}. Raise "
                "data.max_prompt_length, or set data.overlong_prompts=drop."
            )
        if not len(self._kept):
            raise UserError(
                f"{key}: all {len(rows)} prompts are longer than {limit} tokens; the shortest has "
                f"{lengths.min()}. Raise data.max_prompt_length or lower the response limit."
            )
        self.lengths = lengths[self._kept]
        self.longest = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def rows(self) -> Iterator[Row]:
        """In the order of the files."""
        return (self._rows[int(number)] for number in self._kept)

    def row(self, position: int) -> Row:
        epoch, index = divmod(position, len(self))
        index = index if self._seed is None else self._order(epoch)[index]
        return self._rows[int(self._kept[index])]

    def tokens(self, position: int) -> list[int]:
        return _encode([self.row(position)], self._text)[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the rows do."""
        checksum = 0
        for row in self.rows:
            checksum = zlib.crc32(ascii((row.messages, row.ground_truth)).encode(), checksum)
        return f"{len(self)} rows, checksum {checksum:08x}"

    def _shuffled(self, epoch: int) -> np.ndarray:
        # NumPy keeps this generator's stream fixed across its releases, which resuming relies on.
        return np.random.RandomState([self._seed or 0, epoch]).permutation(len(self))


def fitting_prompts(
    config: Config, key: str, rows: Rows, text: Encoder, limit: int, lengths: np.ndarray | None
) -> Prompts:
    seed = config.trainer.seed if config.data.shuffle and key == "data.train_files" else None
    return Prompts(key, rows, text, limit, seed, lengths, config.data.overlong_prompts == "drop")
