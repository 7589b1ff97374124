"""Lets a run from release 0.1 resume, although its data rows are now read differently.

A checkpoint stores its data cursor only as a position in the shuffled list of the rows in use. So
such a run must keep the same list, whatever would be left out or let in today. Its checkpoint has
only a fingerprint of the list, and the list is found by trying the few that are possible.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from megarl.checkpoint.format import Manifest
from megarl.checkpoint.migrations import old_rows
from megarl.data import selection
from megarl.data.fingerprints import fingerprint_rows
from megarl.data.reading import Reading
from megarl.data.store import Row
from megarl.data.stream import Prompts
from megarl.data.tokens import REFUSED, count_tokens, prompt_lengths, why_refused
from megarl.renderers.messages import Messages, with_system_prompt
from megarl.utils.errors import SharedUserError, UserError

_LAST_OLD_FORMAT = 2
# This ends the fingerprint in the later checkpoints of a run that still depends on this module.
_MARK = ", as release 0.1 chose them"


def reading_for(reading: Reading, manifest: Manifest | None) -> Reading:
    """Return how to read the training rows of a run that resumes from `manifest`, if it does.

    A run that release 0.1 began is not stopped by what has been refused only since then.
    """
    if manifest is None or not _began_earlier(manifest):
        return reading
    return replace(reading, keeps_doubtful=True)


def continued(prompts: Prompts, manifest: Manifest, say: Callable[[str], None]) -> Prompts:
    """Return the prompts with which a resumed run continues, in the order that it began with.

    If the data is that of a run which release 0.1 began, this updates the fingerprints in
    `manifest` to today's, and says on the first resume what has changed. Otherwise it returns
    `prompts`, and the usual comparison of fingerprints decides.
    """
    rows = prompts.all_rows
    if not _began_earlier(manifest) or (prompts.fingerprint == manifest.data and not rows.doubts):
        return prompts
    old = _OldReading(prompts)
    kept = next(
        (numbers for numbers in old.lists(manifest) if old.matches(numbers, manifest)), None
    )
    if kept is None:
        return prompts

    is_first_resume = not manifest.data.endswith(_MARK)
    is_same_list = np.array_equal(kept, prompts.kept)
    fingerprints = fingerprint_rows(rows, kept)
    trained = _with_stand_ins(prompts, kept, old.lengths_today(kept))
    result = replace(
        prompts,
        kept=trained,
        lengths=np.minimum(old.lengths_today(trained), prompts.limit),
        sizes=selection.sizes_of_entries(rows, kept),
        fingerprint=fingerprints.text + ("" if is_same_list and not rows.doubts else _MARK),
        column_fingerprints=fingerprints.by_column,
    )
    _check_carried_groups(result, kept, manifest)
    manifest.data = result.fingerprint
    if is_first_resume:
        if manifest.columns is not None and "images" in result.column_fingerprints:
            manifest.columns.setdefault("images", result.column_fingerprints["images"])
        for change in _changes(prompts, old, kept, trained):
            say(f"note: this run began with release 0.1. {change}")
    return result


def _began_earlier(manifest: Manifest) -> bool:
    return manifest.format <= _LAST_OLD_FORMAT or manifest.data.endswith(_MARK)


@dataclass
class _OldReading:
    """Reads a data set's rows again by the rules of release 0.1, to match an old checkpoint."""

    prompts: Prompts

    def read(self, row: Row) -> tuple[Messages, object]:
        """Return the messages and the label that release 0.1 made of a row's record."""
        is_sft = self.prompts.all_rows.reading.has_answers
        data = self.prompts.renderer.data
        return old_rows.messages_and_label(row, data, is_sft)

    def lists(self, manifest: Manifest) -> Iterator[np.ndarray]:
        """Yield the lists of row numbers that a release 0.1 run may have used, likeliest first."""
        rows = self.prompts.all_rows
        count = int(manifest.data.partition(" ")[0])
        if len(self.prompts) == count:
            yield self.prompts.kept
        # Release 0.1 first kept the labels that are no answer, and later left them out.
        candidates = [np.arange(len(rows))]
        if rows.reading.needs_label:
            is_unfit = [old_rows.was_unfit(self.read(row)[1]) for row in rows]
            if any(is_unfit):
                candidates.insert(0, np.flatnonzero(np.logical_not(is_unfit)))
        for numbers in candidates:
            if len(numbers) == count:
                yield numbers
            elif len(numbers) > count:  # the longest were dropped
                for measure in (self.lengths_today, self.lengths_then):
                    shortest = np.argsort(measure(numbers), kind="stable")[:count]
                    yield np.sort(numbers[shortest])

    def matches(self, numbers: np.ndarray, manifest: Manifest) -> bool:
        """Return whether the given rows have the data fingerprint that a checkpoint stores."""
        rows = self.prompts.all_rows
        if manifest.data.endswith(_MARK):
            return fingerprint_rows(rows, numbers).text + _MARK == manifest.data
        checksum = 0
        for number in numbers:
            checksum = zlib.crc32(ascii(self.read(rows[number])).encode(), checksum)
        return manifest.data == f"{len(numbers)} rows, checksum {checksum:08x}"

    def lengths_today(self, numbers: np.ndarray) -> np.ndarray:
        """Return the given rows' lengths in tokens, as the current release reads them."""
        prompts = self.prompts
        lengths = np.zeros(len(prompts.all_rows), np.int32)
        lengths[prompts.kept] = prompts.lengths
        others = np.setdiff1d(numbers, prompts.kept)
        lengths[others] = count_tokens(prompts.all_rows, others, prompts.renderer, prompts.limit)
        return np.take(lengths, numbers)

    def lengths_then(self, numbers: np.ndarray) -> np.ndarray:
        """Estimate the given rows' lengths in tokens, as release 0.1 read them."""
        return np.array([self._length_then(self.prompts.all_rows[number]) for number in numbers])

    def _length_then(self, row: Row) -> int:
        renderer = self.prompts.renderer
        has_system = bool(row.messages) and row.messages[0]["role"] == "system"
        system = row.messages[0]["content"] if has_system else None
        # Only the order of the lengths matters. Most templates dropped a demonstration's reasoning.
        messages = [
            {"role": message["role"], "content": message["content"].rpartition("</think>")[2]}
            for message in self.read(row)[0]
        ]
        old = replace(row, messages=with_system_prompt(messages, system), template_kwargs=None)
        try:
            return next(prompt_lengths([old], renderer, self.prompts.limit))
        except UserError:
            return REFUSED


def _with_stand_ins(prompts: Prompts, kept: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return an old run's list of row numbers, `kept`, with each now unusable row replaced.

    A row that cannot be rendered, or a demonstration that must not be trained, is replaced by the
    next row in use. Other prompts stay, since the checkpoint may hold answers to them.
    """
    rows = prompts.all_rows
    if rows.reading.has_answers:
        is_replaced = ~np.isin(kept, prompts.kept)
    elif lengths.max() > prompts.limit and not prompts.truncation:
        raise SharedUserError(
            f"{rows[kept[lengths.argmax()]].where}: the stored run trains on this prompt, which "
            f"now has {lengths.max()} tokens. To go on, raise data.max_prompt_length to that."
        )
    else:
        is_replaced = lengths == REFUSED
    following = np.searchsorted(prompts.kept, kept) % len(prompts)
    return np.where(is_replaced, prompts.kept[following], kept)


def _check_carried_groups(prompts: Prompts, kept: np.ndarray, manifest: Manifest) -> None:
    """Refuse to resume if the checkpoint has unfinished answers to a row that has been replaced."""
    for group in manifest.pool.groups:
        number = kept[prompts.index(group.id)]
        if number != prompts.row(group.id).number:
            refusal = why_refused(prompts.all_rows, number, prompts.renderer, prompts.limit)
            raise SharedUserError(f"the checkpoint holds unfinished answers to {refusal}")


def _changes(
    prompts: Prompts, old: _OldReading, kept: np.ndarray, trained: np.ndarray
) -> Iterator[str]:
    """Yield a note for each way in which a resumed old run's data rows differ from a new run's."""
    rows = prompts.all_rows
    differing = [n for n in kept if old.read(rows[n]) != (rows[n].written, rows[n].ground_truth)]
    differing = differing or [n for n in kept if rows[n].template_kwargs]
    if differing:
        yield (
            f"The reading of {len(differing)} of its rows has changed, and it goes on with the new "
            f"one. The first is {rows[differing[0]].where}."
        )
    replaced = int((kept != trained).sum())
    staying = len(np.setdiff1d(trained, prompts.kept))
    still_out = len(np.setdiff1d(prompts.kept, kept))
    if replaced:
        yield f"Other rows take the places of the {replaced} that are now left out or refused."
    if staying:
        yield f"The {staying} rows that are now left out stay, since the run began with them."
    if still_out:
        yield f"The {still_out} rows that it left out stay out, although a new run would use them."
    for doubt in rows.doubts.values():
        yield f"It goes on, but a new run would be refused: {doubt}"
