"""The prompt stream: the prompt at position i is a function of the seed and i alone."""

import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from megarl.data.mixing import mixed_order
from megarl.data.store import Row, Rows
from megarl.images import BadImage, digest_of, naming_the_place
from megarl.renderers.pictures import sources_in
from megarl.types import PlacedImage
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.renderers.chat import Renderer

T = TypeVar("T")
_ROWS_PER_CALL = 1024
_Encoded = tuple[list[int], list[PlacedImage]]


class Encoder(Protocol):
    def prompt(self, messages: list[dict[str, Any]], tools: Any) -> str: ...
    def encode(self, rendered: list[str]) -> list[list[int]]: ...
    def with_images(self, tokens: list[int], messages: list[dict[str, Any]]) -> _Encoded: ...


def naming_the_row(row: Row, render: Callable[[Row], T]) -> T:
    try:
        return render(row)
    except BadImage as error:
        raise UserError(f"{row.where}: {error}") from None
    except Exception as error:  # a template may raise anything
        raise UserError(f"{row.where}: the chat template refuses it: {error}") from None


def _encode(rows: Sequence[Row], renderer: Encoder) -> Iterator[_Encoded]:
    texts = [
        naming_the_row(row, lambda row: renderer.prompt(row.messages, row.tools)) for row in rows
    ]
    for row, tokens in zip(rows, renderer.encode(texts), strict=True):
        if not sources_in(row.messages):
            yield tokens, []
            continue
        with naming_the_place(row.where):
            encoded = renderer.with_images(tokens, row.messages)
        yield encoded


def shard_range(rows: Rows, part: int, parts: int) -> range:
    """The numbers of one of several equal runs of the rows, so that ranks can share the work."""
    return range(len(rows) * part // parts, len(rows) * (part + 1) // parts)


def measure(rows: Rows, renderer: Encoder, part: int = 0, parts: int = 1) -> np.ndarray:
    """The lengths in tokens of the prompts in `shard_range(rows, part, parts)`."""
    numbers = shard_range(rows, part, parts)
    size = 1 if rows.has_images else _ROWS_PER_CALL  # a row may hold its images' bytes
    chunks = (numbers[i : i + size] for i in range(0, len(numbers), size))
    encoded = (each for chunk in chunks for each in _encode([rows[i] for i in chunk], renderer))
    return np.fromiter((len(tokens) for tokens, _ in encoded), np.int32)


def as_the_model_reads(prompts: "Prompts", renderer: "Renderer", generates: bool) -> str:
    """The first row's tokens, turned back into text."""
    row = next(prompts.rows)
    text = (
        renderer.prompt(row.messages, row.tools)
        if generates
        else renderer.render(row.messages, False, row.tools)
    )
    return renderer.decode(renderer.encode([text])[0], skip_special=False)


def unfit_remarks(key: str, rows: Rows) -> list[str]:
    return [
        f"{key}: left out {len(numbers)} of {len(rows)} rows whose label is {reason}, which the "
        f"math reward cannot check. The first is {rows[numbers[0]].where}. To train on them, set "
        "reward.function or data.answer_key."
        for reason, numbers in rows.unfit.items()
    ]


def _canonical(value: Any) -> str:
    """The same text in every process, whatever the order of keys. Null fields count as absent."""
    if isinstance(value, dict):
        items = (f"{key!a}: {_canonical(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_canonical, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_canonical, value)) + "]"
    return ascii(value) if isinstance(value, str) else re.sub(" at 0x[0-9a-f]+", "", ascii(value))


class Prompts:
    """The rows that fit `limit` tokens, repeated without end, each epoch in an order of its own."""

    limit_key, other_hint = "data.max_prompt_length", " or lower the response limit"

    def __init__(
        self,
        key: str,
        rows: Rows,
        renderer: Encoder,
        limit: int,
        shuffle_seed: int | None,
        lengths: np.ndarray | None = None,
        may_drop: bool = True,
        keeps_unfit: bool = False,
        truncation: str | None = None,
        weights: Sequence[float] = (),
    ) -> None:
        """`truncation` says where to cut longer prompts. `weights` are `data.train_weights`."""
        self._truncation, self._weights = truncation, weights
        self._rows, self._renderer, self._seed = rows, renderer, shuffle_seed
        self._order = functools.lru_cache(maxsize=4)(self._shuffled)
        lengths = measure(rows, renderer) if lengths is None else lengths
        self._key, self._limit, self._unfit = key, limit, {} if keeps_unfit else rows.unfit
        is_fit = np.ones(len(rows), bool)
        for numbers in self._unfit.values():
            is_fit[numbers] = False
        for number in np.flatnonzero(is_fit & (lengths > limit)) if truncation else ():
            if rows.has_images and sources_in(rows[number].messages):
                raise UserError(
                    f"{rows[number].where}: the prompt has {lengths[number]} tokens, and cutting "
                    f"it to {limit} could cut an image. Set data.overlong_prompts=drop, or raise "
                    f"{self.limit_key}."
                )
        self._cut = int((is_fit & (lengths > limit)).sum()) if truncation else 0
        lengths = np.minimum(lengths, limit) if truncation else lengths
        self._kept = np.flatnonzero(is_fit & (lengths <= limit))
        self.too_long = int(is_fit.sum()) - len(self._kept)
        if self.too_long and not may_drop:
            first = int(np.argmax(is_fit & (lengths > limit)))
            raise UserError(
                f"{rows[first].where}: the prompt has {lengths[first]} tokens, over the limit of "
                f"{limit}; so have {self.too_long} of {len(rows)} in {key}. Raise {self.limit_key}"
                + (", or set data.overlong_prompts=drop." if key.startswith("data.") else ".")
            )
        if not is_fit.any():
            raise UserError("\n".join(unfit_remarks(key, rows)))
        if not len(self._kept):
            raise UserError(
                f"{key}: all {len(rows)} prompts are longer than {limit} tokens; the shortest has "
                f"{lengths.min()}. Raise {self.limit_key}{self.other_hint}."
            )
        self._sizes = np.diff(np.searchsorted(self._kept, [*rows.starts, len(rows)])).tolist()
        if weights and 0 in self._sizes:
            raise UserError(
                f"data.train_weights: entry {self._sizes.index(0) + 1} of {key} has no row to "
                "train on. Remove it and its weight."
            )
        self.lengths = lengths[self._kept]
        self.longest = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def remarks(self) -> list[str]:
        """On the rows that are left out."""
        count = len(self._rows)
        dropped = (
            f"{self._key}: dropped {self.too_long} of {count} prompts over {self._limit} tokens"
        )
        unfit = unfit_remarks(self._key, self._rows) if self._unfit else []
        cut = f"{self._key}: cut {self._cut} of {count} prompts to {self._limit} tokens"
        overlong = [dropped] * bool(self.too_long) + [cut] * bool(self._cut)
        return overlong + unfit + list(self._rows.notes.values())

    @property
    def rows(self) -> Iterator[Row]:
        """In the order of the files."""
        return (self._rows[int(number)] for number in self._kept)

    def index(self, position: int) -> int:
        """Which of the `rows` stands at this position."""
        epoch, index = divmod(position, len(self))
        is_in_order = self._seed is None and not self._weights
        return index if is_in_order else int(self._order(epoch)[index])

    def row(self, position: int) -> Row:
        return self._rows[int(self._kept[self.index(position)])]

    def tokens(self, position: int) -> list[int]:
        ((tokens, _),) = _encode([self.row(position)], self._renderer)
        if self._truncation and (surplus := len(tokens) - self._limit) > 0:
            start = {"left": 0, "middle": self._limit // 2, "right": self._limit}[self._truncation]
            return tokens[:start] + tokens[start + surplus :]
        return tokens

    def images(self, position: int) -> list[PlacedImage]:
        """Those among `tokens(position)`."""
        if not self._rows.has_images:
            return []
        ((_, images),) = _encode([self.row(position)], self._renderer)
        return [replace(image, is_data=True) for image in images]

    def encode(self, text: str) -> list[int]:
        return self._renderer.encode([text])[0]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes when the prompts or the labels do. Checkpoints rely on this very formula."""
        checksum = 0
        for row in self.rows:
            checksum = zlib.crc32(ascii((row.written, row.ground_truth)).encode(), checksum)
        return f"{len(self)} rows, checksum {checksum:08x}"

    @functools.cached_property
    def column_fingerprints(self) -> dict[str, int]:
        """A checksum for each further column that the model or users' code may read."""
        sums: dict[str, int] = {}
        for number, row in enumerate(self.rows):
            own = row.side_columns | {"extra_info": row.extra_info, "tools": row.tools}
            own |= row.columns
            if sources := sources_in(row.messages):
                with naming_the_place(row.where):
                    own["images"] = list(map(digest_of, sources))
            for name, value in own.items():
                if value is not None and value != {}:
                    text = f"{number} {_canonical(value)}"
                    sums[str(name)] = zlib.crc32(text.encode(), sums.get(str(name), 0))
        return sums

    def _shuffled(self, epoch: int) -> np.ndarray:
        if self._weights:
            return mixed_order(self._sizes, self._weights, self._seed, epoch)
        # NumPy keeps this generator's stream fixed across its releases, which resuming relies on.
        return np.random.RandomState([self._seed or 0, epoch]).permutation(len(self))
