"""Makes the endless stream of rows that a run trains on.

The row at a position depends only on the seed and that position, so a checkpoint needs to keep
only how far the run has come. A row in `data.skip_rows` keeps its positions, and the run passes
over them, so that every other prompt keeps its place and its samples' seeds.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from megarl.data.mixing import mixed_order
from megarl.data.selection import without_skipped
from megarl.data.store import Row, Rows
from megarl.data.tokens import answer_sequences, prompt_text, prompt_tokens

if TYPE_CHECKING:  # `megarl data` without a model imports neither torch nor transformers
    from megarl.renderers.chat import Renderer
    from megarl.types import PlacedImage, Sequence

_REMEMBERED_EPOCHS = 4


@dataclass(eq=False)
class Prompts:
    """Streams the rows that a task uses, repeated without end, each epoch in its own order.

    Attributes:
        key: the config key that names the files, for messages.
        all_rows: every row that was read, also those that are left out.
        limit: the most tokens of a prompt, or for SFT and DPO of a whole sequence.
        kept: the numbers of the rows in use, [len(self)].
        lengths: the number of tokens of each row in use, [len(self)].
        fingerprint: a text that changes when the prompts or the labels do.
        column_fingerprints: a checksum of each further column that the model or code may read.
        remarks: messages for the user about rows that are left out, cut or repeated.
        seed: shuffles each epoch. With None the rows come in the order of the files.
        weights: each entry's share of the prompts, from `data.train_weights`.
        sizes: the number of rows in use from each entry of the list of files.
        truncation: "left", "right" or "middle", where longer prompts lose their surplus tokens.
        done: positions ahead of a fork's start that its original has already trained or dropped.
    """

    key: str
    all_rows: Rows
    renderer: "Renderer"
    limit: int
    kept: np.ndarray
    lengths: np.ndarray
    fingerprint: str
    column_fingerprints: dict[str, int]
    remarks: list[str] = field(default_factory=list)
    seed: int | None = None
    weights: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    truncation: str | None = None
    done: frozenset[int] = frozenset()
    _orders: dict[int, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.kept)

    @property
    def epoch_size(self) -> int:
        """Return the number of rows in use, less those that `data.skip_rows` names."""
        return len(without_skipped(self.all_rows, self.kept))

    @property
    def longest(self) -> int:
        """Return the number of tokens of the longest row in use."""
        return int(self.lengths.max())

    @property
    def rows(self) -> Iterator[Row]:
        """Iterate once over the rows in use, in the order of the files."""
        return (self.all_rows[int(number)] for number in without_skipped(self.all_rows, self.kept))

    def index(self, position: int) -> int:
        """Map a position in the shuffled prompt stream to an index among the rows in use."""
        epoch, index = divmod(position, len(self))
        if self.seed is None and not self.weights:
            return index
        return int(self._order(epoch)[index])

    def number(self, position: int) -> int:
        """Return the number of the row at a position of the data stream."""
        return int(self.kept[self.index(position)])

    def row(self, position: int) -> Row:
        return self.all_rows[self.number(position)]

    def skips(self, position: int) -> bool:
        """Tell whether the run passes over a position of the data stream."""
        return position in self.done or self.number(position) in self.all_rows.skipped

    def positions_from(self, start: int) -> Iterator[int]:
        """Iterate without end over the positions that the run does not pass over."""
        return itertools.filterfalse(self.skips, itertools.count(start))

    def tokens(self, position: int) -> list[int]:
        """Return the token ids of the prompt at a position of the data stream, truncated if set."""
        tokens, _ = prompt_tokens(self.row(position), self.renderer)
        surplus = len(tokens) - self.limit
        if not self.truncation or surplus <= 0:
            return tokens
        start = {"left": 0, "middle": self.limit // 2, "right": self.limit}[self.truncation]
        return tokens[:start] + tokens[start + surplus :]

    def images(self, position: int) -> list["PlacedImage"]:
        """Return the images, with token offsets, of the prompt at a position of the data stream."""
        if not self.all_rows.has_images:
            return []
        _, images = prompt_tokens(self.row(position), self.renderer)
        return [replace(image, is_data=True) for image in images]

    def sequences(self, position: int) -> list["Sequence"]:
        """Return the training sequences of the SFT row at a position of the data stream."""
        row = self.row(position)
        return answer_sequences(row, row.messages, self.renderer)

    def pair(self, position: int) -> tuple[list["Sequence"], list["Sequence"]]:
        """Return the chosen and rejected sequences of the DPO row at a position of the stream."""
        row = self.row(position)
        assert row.rejected is not None, "these rows were not read as preferences"
        chosen = answer_sequences(row, row.messages, self.renderer)
        rejected = answer_sequences(row, row.rejected, self.renderer)
        return chosen, rejected

    def as_the_model_reads(self) -> str:
        """Return the first row's tokens as text, so that a user can check the chat template."""
        row = next(self.rows)
        if self.all_rows.reading.has_answers:
            tokens = answer_sequences(row, row.messages, self.renderer)[-1].tokens
        else:
            (tokens,) = self.renderer.encode([prompt_text(row, self.renderer)])
        return self.renderer.decode(tokens, skip_special=False)

    def _order(self, epoch: int) -> np.ndarray:
        order = self._orders.get(epoch)
        if order is not None:
            return order
        if self.weights:
            order = mixed_order(self.sizes, self.weights, self.seed, epoch)
        else:  # NumPy keeps this generator's stream fixed across releases, which a resume needs
            order = np.random.RandomState([self.seed or 0, epoch]).permutation(len(self))
        if len(self._orders) >= _REMEMBERED_EPOCHS:
            self._orders.pop(min(self._orders), None)
        self._orders[epoch] = order
        return order
