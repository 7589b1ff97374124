"""The prompt stream: the prompt at position i is a function of the seed and i alone."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from megarl.data.rows import Row
from megarl.errors import UserError

_ROWS_PER_CALL = 1024


class Encoder(Protocol):
    def render(self, messages: list[dict[str, str]]) -> str: ...
    def encode(self, rendered: list[str]) -> list[list[int]]: ...


class Prompts:
    """The rows that fit `limit` tokens, repeated without end, each epoch in an order of its own."""

    def __init__(
        self, key: str, rows: Sequence[Row], text: Encoder, limit: int, shuffle_seed: int | None
    ) -> None:
        self._text, self._seed = text, shuffle_seed
        self._order = functools.lru_cache(maxsize=4)(self._shuffled)
        chunks = (rows[i : i + _ROWS_PER_CALL] for i in range(0, len(rows), _ROWS_PER_CALL))
        encoded = itertools.chain.from_iterable(map(self._encode, chunks))
        lengths = [len(tokens) for tokens in encoded]
        self.rows = [row for row, length in zip(rows, lengths, strict=True) if length <= limit]
        self.too_long = len(rows) - len(self.rows)
        if not self.rows:
            raise UserError(
                f"{key}: all {len(rows)} prompts are longer than {limit} tokens; the shortest has "
                f"{min(lengths)}. Raise data.max_prompt_length or lower the response limit."
            )
        self.longest = max(length for length in lengths if length <= limit)

    def __len__(self) -> int:
        return len(self.rows)

    def row(self, position: int) -> Row:
        epoch, index = divmod(position, len(self.rows))
        return self.rows[index if self._seed is None else self._order(epoch)[index]]

    def tokens(self, position: int) -> list[int]:
        return self._encode([self.row(position)])[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the rows do."""
        checksum = 0
        for row in self.rows:
            checksum = zlib.crc32(ascii((row.messages, row.ground_truth)).encode(), checksum)
        return f"{len(self.rows)} rows, checksum {checksum:08x}"

    def _shuffled(self, epoch: int) -> np.ndarray:
        # NumPy keeps this generator's stream fixed across its releases, which resuming relies on.
        return np.random.RandomState([self._seed or 0, epoch]).permutation(len(self.rows))

    def _encode(self, rows: Sequence[Row]) -> list[list[int]]:
        rendered = []
        for row in rows:
            try:
                rendered.append(self._text.render(row.messages))
            except Exception as error:  # a template may raise anything
                raise UserError(
                    f"the chat template refuses row {row.number + 1}: {error}"
                ) from None
        return self._text.encode(rendered)
