"""Loads data, from a list of files to the stream of a task's tokenized prompts.

    rows = read_rows(TRAIN, config.data, Reading("prompts"), world)
    prompts = make_prompts(TRAIN, rows, config.data, renderer, 512, world, is_training=True, seed=0)

All ranks call these two together, and a mistake that one rank finds raises on all. With None for
`world` they work in this process alone, and torch is not imported.
"""

import contextlib
import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from megarl.config import DataConfig
from megarl.config.schema.data import TRUNCATIONS
from megarl.data import readers, selection
from megarl.data.columns import Record
from megarl.data.fingerprints import Fingerprints, fingerprint_rows
from megarl.data.reading import Reading
from megarl.data.rows import RowReader
from megarl.data.store import Row, Rows
from megarl.data.stream import Prompts
from megarl.data.tokens import REFUSED, count_tokens, why_refused
from megarl.utils.errors import SharedUserError, UserError

if TYPE_CHECKING:
    from megarl.distributed.world import World
    from megarl.renderers.chat import Renderer

__all__ = ["TRAIN", "VALIDATION", "Reading", "listed_prompts", "make_prompts", "read_rows"]

T = TypeVar("T")
TRAIN = "data.train_files"
VALIDATION = "data.val_files"


def read_rows(
    key: str,
    data_config: DataConfig,
    reading: Reading,
    world: "World | None",
    given: Iterable[Any] | None = None,
) -> Rows:
    """Read a list of data files into rows. One rank of each node reads, and the others share that.

    Args:
        key: the config key of the list, such as "data.train_files" or "tasks.math.data.val_files".
        given: a script's records, which are read in place of the files.
    """
    if world is None or world.size == 1:
        with failing_together_if(world):
            return _read_here(key, data_config, reading, given)

    # Ranks can open each other's files if they are on one host and see the same process ids.
    node = (socket.gethostname(), os.getuid(), os.readlink("/proc/self/ns/pid"))
    reader_rank = world.all_gather(node).index(node)
    rows = None
    address = None
    with failing_together_if(world):
        if world.rank == reader_rank:
            rows = _read_here(key, data_config, reading, given)
            address = rows.publish()
    address = world.all_gather(address)[reader_rank]
    assert address is not None
    with failing_together_if(world):
        if rows is None:
            rows = Rows.attach(address, reading)
    if len(set(world.all_gather((len(rows), rows.checksum)))) > 1:
        raise SharedUserError(f"{key}: the nodes have read different rows. Give all the same data.")
    return rows


def _read_here(key: str, data: DataConfig, reading: Reading, given: Iterable[Any] | None) -> Rows:
    is_validation = key.endswith("val_files")
    patterns = data.val_files if is_validation else data.train_files
    if is_validation:
        data = replace(data, train_sources=[], skip_sources=[])
    rows = Rows(reading)
    reader = RowReader(data, rows)
    if given is None:
        header_keys = reader.prompt_keys
        if reading.form == "preferences":
            header_keys += ("chosen",)
        for files in readers.find_files(key, patterns):
            rows.starts.append(len(rows))
            for file, source in files:
                needs_header = reading.form != "columns"
                records = readers.read_records(file, header_keys, data.encoding, needs_header)
                reader.add(records, reading.default_source or source)
        no_rows = f"{key}: there are no rows in {', '.join(patterns)}"
    else:
        argument = "val_data" if is_validation else "train_data"
        rows.starts.append(0)
        records = readers.script_records(argument, given)
        reader.add(records, reading.default_source or argument, is_file=False)
        no_rows = f"{argument} has no rows"

    # Validation may be text alone where training has images.
    reader.finish(checks_image_key=not is_validation or not data.train_files)
    if not rows:
        raise UserError(no_rows)
    if not len(selection.usable_numbers(rows)):
        raise UserError("\n".join(selection.remarks_on(key, rows)))
    if not is_validation:
        selection.skip(key, rows, data.skip_rows)
        selection.require_some(key, rows, selection.usable_numbers(rows))
    return rows


def make_prompts(
    key: str,
    rows: Rows,
    data_config: DataConfig,
    renderer: "Renderer",
    limit: int,
    world: "World | None",
    *,
    is_training: bool,
    seed: int,
) -> Prompts:
    """Check and measure every row with the model's tokenizer, and put those that fit in order.

    The ranks share the work. They also compute the fingerprints now, so that a save does not wait.

    Args:
        limit: the most tokens of a prompt, or for SFT and DPO of a whole sequence.
        is_training: only training shuffles its rows and applies `data.train_weights`.
    """
    overlong = data_config.overlong_prompts
    weights = list(data_config.train_weights) if is_training else []
    usable = selection.usable_numbers(rows)
    if not is_training:  # there is no order to keep
        usable = selection.without_skipped(rows, usable)
    with failing_together_if(world):
        own_lengths = count_tokens(rows, usable[_own_share(len(usable), world)], renderer, limit)
    lengths = np.concatenate(_all_gather(own_lengths, world))

    with failing_together_if(world):
        is_refused = lengths == REFUSED
        if is_refused.any():
            refusal = why_refused(rows, usable[is_refused][0], renderer, limit)
            if is_refused.all():
                raise UserError(refusal)
            rows.refuse("rendering", refusal)
            usable = usable[~is_refused]
            lengths = lengths[~is_refused]
        kept, lengths, remarks = selection.apply_limit(key, rows, usable, lengths, limit, overlong)
        selection.require_some(key, rows, kept)
        trained = selection.sizes_of_entries(rows, selection.without_skipped(rows, kept))
        if weights and 0 in trained:
            raise UserError(
                f"data.train_weights: entry {trained.index(0) + 1} of {key} has no row to train "
                "on. Remove it and its weight."
            )
        share = _own_share(len(kept), world)
        own_fingerprints = fingerprint_rows(rows, kept[share], share.start)
    fingerprints = Fingerprints()
    for part in _all_gather(own_fingerprints, world):
        fingerprints.extend(part)

    return Prompts(
        key=key,
        all_rows=rows,
        renderer=renderer,
        limit=limit,
        kept=kept,
        lengths=lengths,
        fingerprint=fingerprints.text,
        column_fingerprints=fingerprints.by_column,
        remarks=remarks + selection.remarks_on(key, rows),
        seed=seed if is_training and data_config.shuffle else None,
        weights=weights,
        sizes=selection.sizes_of_entries(rows, kept),
        truncation=overlong if overlong in TRUNCATIONS else None,
    )


def listed_prompts(
    items: Iterable[Any],
    data_config: DataConfig,
    renderer: "Renderer",
    limit: int,
    reading: Reading | None = None,
) -> Prompts | None:
    """Tokenize what a script passes to `Policy.generate` as prompts. Return None for no items.

    The items keep their order, and one over `limit` tokens is refused. No rank waits for another
    here.

    Args:
        items: texts, lists of messages, rows as dicts, or lists of token ids.
        reading: how to read the dicts. Unset: as plain prompts.
    """
    reading = replace(reading or Reading("prompts"), needs_label=False, why_unfit=None)
    rows = _listed_rows(items, data_config, reading, renderer.vocab_size)
    if not rows:
        return None
    data = replace(data_config, overlong_prompts="error")
    return make_prompts("the prompts", rows, data, renderer, limit, None, is_training=False, seed=0)


def _listed_rows(items: Iterable[Any], data: DataConfig, reading: Reading, vocabulary: int) -> Rows:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise UserError(
            "prompts must be a list of texts, conversations, rows or lists of token ids, "
            f"not {items!r:.60}"
        )
    rows = Rows(reading)
    data = replace(data, answer_key=None, train_sources=[], skip_sources=[])
    row_reader = RowReader(data, rows)
    prompt_reader = RowReader(replace(data, prompt_key="prompt", prompt_template=None), rows)
    for index, listed in enumerate(items):
        where = f"prompts[{index}]"
        item = readers.plain_value(listed)
        if isinstance(item, dict):
            row_reader.add([Record(item, where)], "prompts", is_file=False)
        elif isinstance(item, list | tuple) and item and all(type(i) is int for i in item):
            if not all(0 <= token < vocabulary for token in item):
                raise UserError(f"{where}: token ids must be from 0 to {vocabulary - 1}")
            row = Row(index, [], None, "prompts", {}, where, token_ids=list(item))
            row.record = {"prompt": row.token_ids}
            rows.append(row)
        else:
            prompt_reader.add([Record({"prompt": item}, where)], "prompts", is_file=False)
        if len(rows) == index:
            raise UserError(f"{where} is empty")
    return rows


def failing_together_if(world: "World | None") -> contextlib.AbstractContextManager[None]:
    """Return a context in which a user's mistake raises on all ranks, if there is a `world`."""
    if world is None:
        return contextlib.nullcontext()
    from megarl.distributed.runtime import failing_together  # which imports torch

    return failing_together(world)


def _all_gather(value: T, world: "World | None") -> list[T]:
    return [value] if world is None else world.all_gather(value)


def _own_share(count: int, world: "World | None") -> slice:
    """Return this rank's part of `count` items, which are dealt out in equal consecutive runs."""
    if world is None:
        return slice(0, count)
    return slice(count * world.rank // world.size, count * (world.rank + 1) // world.size)
