"""Stores all that a step's updates read, in `record/updates/step_N/`, and reads it.

The record does not hold the loss function, but its derivative by each token's log-prob and entropy.
By the chain rule that gives the same gradient, and a replay then needs no reference model, critic,
teacher or code of the user's. It also makes the gradient a plain sum over tokens.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from megarl.record.files import UPDATES, read_json, read_table, write_json, write_table

_STEP = "step.json"
_FIELD = "fields/"
_PLACE = ("task", "row", "group", "sample", "sequence")
_IMAGE = pa.struct(
    [
        ("start", pa.int32()),
        ("length", pa.int32()),
        ("grid", pa.list_(pa.int32())),
        ("digest", pa.string()),
        ("source", pa.large_string()),  # only where a file has the image for the first time
    ]
)
_SEQUENCE_ARRAYS = {
    "tokens": np.int32,
    "loss_mask": np.bool_,
    "engine_logprobs": np.float32,
    "versions": np.int32,
    "routes": np.int16,
}
_OUTPUT_ARRAYS = ("logprobs", "entropy", "weight", "entropy_weight")
_ROW_GROUP_SIZE = 64  # so that one episode can be read without the gigabytes around it


@dataclass
class RecordedSequence:
    """Holds one sequence of a step, as its episode or a training loop gave it.

    Attributes:
        batch: the number of the step's mini-batch that has it, or None if no pass computed it.
        owner_rank, index: with `batch`, the key by which a `TokenOutputs` names it.
        tokens, loss_mask, versions: [length].
        engine_logprobs: [length], or None if the engine gave none.
        routes: the experts that the trainer replayed, flattened, or None.
        images: the fields of each `PlacedImage`.
        task, row, group, sample, sequence: its place among the step's episodes. They are None if a
            training loop made it up itself.
    """

    batch: int | None
    owner_rank: int
    index: int
    tokens: np.ndarray
    loss_mask: np.ndarray
    engine_logprobs: np.ndarray | None
    versions: np.ndarray
    routes: np.ndarray | None = None
    images: list[dict[str, Any]] = field(default_factory=list)
    task: str | None = None
    row: int | None = None
    group: int | None = None
    sample: int | None = None
    sequence: int | None = None


@dataclass
class TokenOutputs:
    """Holds what one forward and backward pass made of a sequence. Arrays are [trained_tokens].

    Attributes:
        operation: the pass's place in `RecordedStep.operations`.
        weight: minus the derivative of the aggregated loss by the token's log-prob. The update
            makes a token with a positive weight more likely.
        entropy_weight: the same for the entropy at the token.
        fields: the loss's inputs, such as `advantages` and `ref_logprobs`.
    """

    operation: int
    owner_rank: int
    index: int
    logprobs: np.ndarray
    entropy: np.ndarray
    weight: np.ndarray
    entropy_weight: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class RecordedStep:
    """Describes one step's calls to the policy, and names the files that hold their tokens.

    Attributes:
        operations: in their order. A pass is {"kind": "pass", "batch", "is_first", "truncates"},
            where `is_first` says that the gradients were zero before it. An optimizer step is
            {"kind": "optim_step", "lr", "grad_norm", "has_gradients"}.
        settings: the config keys that decide what the trainer computes.
        folders: where those of them that name a model were found.
    """

    step: int
    operations: list[dict[str, Any]]
    settings: dict[str, Any]
    folders: dict[str, str]
    sequence_ranks: list[int]
    output_ranks: list[int]

    def files(self, run: Path, kind: str) -> list[Path]:
        """Return the paths of all ranks' "sequences" or "outputs"."""
        ranks = self.sequence_ranks if kind == "sequences" else self.output_ranks
        return [_file(run, self.step, kind, rank) for rank in ranks]


def folder_of(run: Path, step: int) -> Path:
    return run / UPDATES / f"step_{step}"


def write_step(run: Path, step: RecordedStep) -> None:
    write_json(folder_of(run, step.step) / _STEP, vars(step))


def read_step(run: Path, step: int) -> RecordedStep | None:
    """Return the description of a step, or None unless the record has all of its files."""
    content = read_json(folder_of(run, step) / _STEP)
    if content is None:
        return None
    del content["format"]
    found = RecordedStep(**content)
    files = [*found.files(run, "sequences"), *found.files(run, "outputs")]
    return found if all(file.exists() for file in files) else None


def write_sequences(run: Path, step: int, rank: int, sequences: list[RecordedSequence]) -> None:
    """Write the sequences that one rank owned in a step."""
    columns = {
        name: pa.array([getattr(sequence, name) for sequence in sequences], kind)
        for name, kind in (
            *((name, pa.int64()) for name in ("batch", "owner_rank", "index", *_PLACE[1:])),
            ("task", pa.string()),
        )
    }
    for name, dtype in _SEQUENCE_ARRAYS.items():
        columns[name] = _lists([getattr(sequence, name) for sequence in sequences], dtype)

    images = []
    digests = set()
    for sequence in sequences:
        own = []
        for image in sequence.images:
            own.append(image | {"source": None} if image["digest"] in digests else image)
            digests.add(image["digest"])
        images.append(own)
    columns["images"] = pa.array(images, pa.list_(_IMAGE))
    write_table(_file(run, step, "sequences", rank), pa.table(columns), _ROW_GROUP_SIZE)


def find_rows(file: Path, columns: list[str], wanted: Collection[tuple[int, ...]]) -> list[int]:
    """Return the numbers of a file's rows whose values in some columns are among `wanted`."""
    table = read_table(file, columns)[0]
    values = zip(*(table[name].to_pylist() for name in columns), strict=True)
    return [number for number, own in enumerate(values) if own in wanted]


def read_sequences(file: Path, rows: list[int] | None = None) -> list[RecordedSequence]:
    """Read a file's sequences. If only some `rows` are read, an image may lack its source."""
    table = read_table(file, rows=rows)[0]
    arrays = {name: _arrays(table[name]) for name in _SEQUENCE_ARRAYS}
    sequences = []
    sources: dict[str, str] = {}
    for number, row in enumerate(table.drop_columns(list(arrays)).to_pylist()):
        for image in row["images"]:
            image["source"] = sources.setdefault(image["digest"], image["source"])
        own = {name: values[number] for name, values in arrays.items()}
        sequences.append(RecordedSequence(**row, **own))
    return sequences


def write_outputs(run: Path, step: int, rank: int, outputs: list[TokenOutputs]) -> None:
    """Write what the passes of a step made of one data-parallel rank's sequences."""
    columns = {
        name: pa.array([getattr(each, name) for each in outputs], pa.int64())
        for name in ("operation", "owner_rank", "index")
    }
    for name in _OUTPUT_ARRAYS:
        columns[name] = _lists([getattr(each, name) for each in outputs], np.float32)
    for name in sorted({name for each in outputs for name in each.fields}):
        columns[_FIELD + name] = _lists([each.fields.get(name) for each in outputs], np.float32)
    write_table(_file(run, step, "outputs", rank), pa.table(columns), _ROW_GROUP_SIZE)


def read_outputs(file: Path, rows: list[int] | None = None) -> list[TokenOutputs]:
    table = read_table(file, rows=rows)[0]
    names = [name for name in table.column_names if name.startswith(_FIELD)]
    arrays = {name: _arrays(table[name]) for name in (*_OUTPUT_ARRAYS, *names)}
    outputs = []
    for number, row in enumerate(table.drop_columns(list(arrays)).to_pylist()):
        own = {
            name: values[number] for name, values in arrays.items() if values[number] is not None
        }
        fields = {name.removeprefix(_FIELD): own.pop(name) for name in names if name in own}
        outputs.append(TokenOutputs(**row, **own, fields=fields))
    return outputs


def _file(run: Path, step: int, kind: str, rank: int) -> Path:
    return folder_of(run, step) / f"{kind}.rank_{rank}.parquet"


def _lists(arrays: Sequence[np.ndarray | None], dtype: type) -> pa.Array:
    """Make a column of lists, without a Python object for each number."""
    present = [array for array in arrays if array is not None]
    values: np.ndarray = np.concatenate(
        [np.empty(0, dtype), *present], dtype=dtype, casting="unsafe"
    )
    offsets = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
    is_null = pa.array([array is None for array in arrays], pa.bool_())
    return pa.LargeListArray.from_arrays(offsets, values, mask=is_null)


def _arrays(column: pa.ChunkedArray) -> list[Any]:
    """Return a column of lists as an array or None for each row."""
    return [row.values.to_numpy(zero_copy_only=False) if row.is_valid else None for row in column]
