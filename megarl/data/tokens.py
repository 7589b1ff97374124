"""Turns rows into tokens, and counts their tokens in bounded memory.

Every row passes the renderer here before training starts, so a row of which the chat template would
lose a part is refused by its file and line.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from megarl.data.store import Row, Rows
from megarl.images import BadImage
from megarl.renderers.messages import Messages, is_trained
from megarl.renderers.pictures import sources_in
from megarl.utils.errors import UserError

if TYPE_CHECKING:  # `megarl data` without a model imports neither torch nor transformers
    from megarl.renderers.chat import Renderer
    from megarl.types import PlacedImage, Sequence

UNCOUNTED = np.iinfo(np.int32).max  # the length of a row that is far over the limit
REFUSED = -1  # the length of a row that the renderer refuses, where that may be passed over
_CHARACTERS_PER_CALL = 2**17  # the tokenizer takes over 100 bytes for each
_TOKENS_PER_SEAM = 64  # the most that cutting a text in two is taken to add to its count


@contextlib.contextmanager
def _naming_the_row(row: Row) -> Iterator[None]:
    try:
        yield
    except (BadImage, ValueError) as error:
        raise UserError(f"{row.where}: {error}") from None
    except Exception as error:  # a template may raise anything
        raise UserError(f"{row.where}: the chat template refuses it: {error}") from None


def prompt_text(row: Row, renderer: "Renderer") -> str:
    """Return a row's prompt in the model's chat template."""
    with _naming_the_row(row):
        return renderer.prompt(row.messages, row.tools, row.template_kwargs)


def prompt_tokens(row: Row, renderer: "Renderer") -> tuple[list[int], list["PlacedImage"]]:
    """Return the tokens of a row's prompt, and the images among them."""
    if row.token_ids is not None:
        return list(row.token_ids), []
    (tokens,) = renderer.encode([prompt_text(row, renderer)])
    if not sources_in(row.messages):
        return tokens, []
    with _naming_the_row(row):
        return renderer.with_images(tokens, row.messages)


def answer_sequences(row: Row, messages: Messages, renderer: "Renderer") -> list["Sequence"]:
    """Return the sequences that train the answers in one of a row's conversations."""
    from megarl.renderers.demonstrations import demonstration  # which imports transformers

    with _naming_the_row(row):
        return demonstration(renderer, messages, row.tools, row.template_kwargs)


def count_tokens(rows: Rows, numbers: np.ndarray, renderer: "Renderer", limit: int) -> np.ndarray:
    """Return each given row's length in tokens, or `UNCOUNTED` if it is far over `limit`.

    For SFT and DPO that is the length of the row's longest sequence. A row that the renderer
    refuses raises a UserError, or under `Reading.keeps_doubtful` has the length `REFUSED`.
    """
    try:
        return _count(rows, numbers, renderer, limit)
    except UserError:
        if not rows.reading.keeps_doubtful:
            raise
    lengths = np.full(len(numbers), REFUSED, np.int32)
    for index in range(len(numbers)):
        with contextlib.suppress(UserError):
            (lengths[index],) = _count(rows, numbers[index : index + 1], renderer, limit)
    return lengths


def _count(rows: Rows, numbers: np.ndarray, renderer: "Renderer", limit: int) -> np.ndarray:
    chosen = (rows[int(number)] for number in numbers)
    if rows.reading.has_answers:
        return np.fromiter((_longest_sequence(row, renderer, limit) for row in chosen), np.int32)
    return np.fromiter(prompt_lengths(chosen, renderer, limit), np.int32)


def why_refused(rows: Rows, number: int, renderer: "Renderer", limit: int) -> str:
    """Return the error message that explains why the chat template cannot render a data row."""
    try:
        _count(rows, np.array([number]), renderer, limit)
    except UserError as error:
        return str(error)
    return ""


def prompt_lengths(rows: Iterable[Row], renderer: "Renderer", limit: int) -> Iterator[int]:
    """Yield the length of each row's prompt. Short texts go to the tokenizer in batches."""
    batch: list[str] = []
    size = 0
    for row in rows:
        text = prompt_text(row, renderer)
        is_plain = row.token_ids is None and not sources_in(row.messages)
        if batch and (not is_plain or size + len(text) > _CHARACTERS_PER_CALL):
            yield from map(len, renderer.encode(batch))
            batch = []
            size = 0
        if _is_far_too_long(text, renderer, limit):
            yield UNCOUNTED
        elif is_plain:
            batch.append(text)
            size += len(text) + 1
        else:
            yield len(prompt_tokens(row, renderer)[0])
    if batch:
        yield from map(len, renderer.encode(batch))


def _longest_sequence(row: Row, renderer: "Renderer", limit: int) -> int:
    longest = 0
    for messages in filter(None, [row.messages, row.rejected]):
        if _is_far_too_long(_text_of_last_sequence(messages), renderer, limit):
            return UNCOUNTED
        for sequence in answer_sequences(row, messages, renderer):
            longest = max(longest, len(sequence.tokens))
    return longest


def _text_of_last_sequence(messages: Messages) -> str:
    """Return the text that any chat template keeps up to the last trained turn, to bound length.

    That leaves out the reasoning of earlier turns.
    """
    last = max((i for i in range(len(messages)) if is_trained(messages, i)), default=0)
    texts = [message["content"].rpartition("</think>")[2] for message in messages[:last]]
    texts += [messages[last].get("reasoning_content", ""), messages[last]["content"]]
    return "".join(texts)


def _is_far_too_long(text: str, renderer: "Renderer", limit: int) -> bool:
    """Return whether a long text surely exceeds `limit` tokens, reading it a piece at a time."""
    if len(text) <= _CHARACTERS_PER_CALL:
        return False
    count = 0
    for start in range(0, len(text), _CHARACTERS_PER_CALL):
        (tokens,) = renderer.encode([text[start : start + _CHARACTERS_PER_CALL]])
        count += len(tokens) - _TOKENS_PER_SEAM
        if count > limit:
            return True
    return False
