"""Gives an episode's recorded tokens as text, each with the numbers that were recorded for it."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from megarl.record import updates
from megarl.record.files import TOKENIZER
from megarl.record.updates import RecordedSequence, TokenOutputs
from megarl.utils.errors import UserError


@dataclass
class TokenTrace:
    """Holds a sequence together with the first pass over it, if the step's update computed it."""

    sequence: RecordedSequence
    outputs: TokenOutputs | None

    def columns(self) -> dict[str, np.ndarray]:
        """Return the recorded numbers of the trained tokens by name, each [trained_tokens]."""
        sequence = self.sequence
        columns = {"version": sequence.versions[sequence.loss_mask]}
        if sequence.engine_logprobs is not None:
            columns["engine_logprob"] = sequence.engine_logprobs[sequence.loss_mask]
        outputs = self.outputs
        if outputs:
            # In a later mini-batch the weights have moved, and the engine's are the old ones.
            columns["trainer_logprob"] = outputs.fields.get("old_logprobs", outputs.logprobs)
            columns["entropy"] = outputs.entropy
            columns["weight"] = outputs.weight
            if "advantages" in outputs.fields:
                columns["advantage"] = outputs.fields["advantages"]
        return columns


def read_traces(
    run: Path, step: int, only: Collection[tuple[int, int]] | None = None
) -> dict[tuple[int, int], list[TokenTrace]] | None:
    """Return each episode's sequences by group and sample, or None if the tokens are gone.

    Args:
        only: the group and sample of the episodes to read. All of a step may take gigabytes.
    """
    recorded = updates.read_step(run, step)
    if recorded is None:
        return None
    sequences = []
    outputs = []
    try:
        for file in recorded.files(run, "sequences"):
            rows = None if only is None else updates.find_rows(file, ["group", "sample"], only)
            sequences += updates.read_sequences(file, rows)
        keys = {(sequence.owner_rank, sequence.index) for sequence in sequences}
        for file in recorded.files(run, "outputs"):
            rows = None if only is None else updates.find_rows(file, ["owner_rank", "index"], keys)
            outputs += updates.read_outputs(file, rows)
    except FileNotFoundError:  # the job has just removed them
        return None
    first_pass: dict[tuple[int | None, int, int], TokenOutputs] = {}
    for each in sorted(outputs, key=lambda each: each.operation):
        batch = recorded.operations[each.operation]["batch"]
        first_pass.setdefault((batch, each.owner_rank, each.index), each)

    episodes: dict[tuple[int, int], dict[Any, TokenTrace]] = {}
    for sequence in sequences:
        if sequence.group is not None and sequence.sample is not None:
            key = (sequence.batch, sequence.owner_rank, sequence.index)
            traces = episodes.setdefault((sequence.group, sequence.sample), {})
            traces.setdefault(sequence.sequence, TokenTrace(sequence, first_pass.get(key)))
    return {id: [traces[number] for number in sorted(traces)] for id, traces in episodes.items()}


def token_texts(run: Path, tokens: np.ndarray) -> list[str]:
    """Return each token's text. A character of several tokens stands at the last of them."""
    file = run / TOKENIZER
    if not file.exists():  # the model's tokenizer is not one of the tokenizers library
        return [f"<{token}>" for token in tokens]
    tokenizer = _tokenizer(file, file.stat().st_mtime_ns)
    stream = DecodeStream(skip_special_tokens=False)
    texts = []
    for token in tokens.tolist():
        try:
            texts.append(stream.step(tokenizer, token) or "")
        except Exception:  # it raises a bare one where bytes that are no UTF-8 spoil earlier text
            stream = DecodeStream(skip_special_tokens=False)
            texts.append(tokenizer.decode([token], skip_special_tokens=False))
    return texts


@functools.lru_cache(maxsize=4)
def _tokenizer(file: Path, version: int) -> Any:
    try:
        return Tokenizer.from_buffer(file.read_bytes())
    except Exception as error:  # the library raises bare Exceptions
        raise UserError(f"{file} is damaged: {error}") from None
