"""Turns records into rows, each with its messages, its label and its source.

Whatever a record holds either reaches the model or the user's code, or is named in a note. A row
whose question would lose a part is refused.
"""

import functools
import zlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from megarl import images
from megarl.config import DataConfig
from megarl.data import conversations, labels, limits
from megarl.data.columns import Record, is_blank, plain_name, structured
from megarl.data.conversations import ALPACA_KEY, CHAT_KEYS, TEXT_KEYS, Prompt
from megarl.data.media import RowImages
from megarl.data.reasoning import with_reasoning
from megarl.data.store import Row, Rows
from megarl.data.template import PromptTemplate
from megarl.data.unread import check_unread
from megarl.data.verdicts import Verdicts
from megarl.renderers import pictures
from megarl.renderers.messages import (
    RAW,
    Messages,
    is_empty,
    is_message,
    is_trained,
    tool_schemas,
    with_completion,
    with_system_prompt,
)
from megarl.utils.errors import UserError

_REMEMBERED_URLS = 16


class RowReader:
    """A row reader takes the records of one list of files, and stores a row for each.

    Call `add` for each file and then `finish`.

    Attributes:
        prompt_keys: the columns that may hold the prompt. They also identify a table's header.
    """

    def __init__(self, data: DataConfig, rows: Rows) -> None:
        self._rows = rows
        self._data = data
        self._reading = rows.reading
        self._template = None
        if data.prompt_template is not None:
            self._template = PromptTemplate(data.prompt_template)
        self.prompt_keys = self._choose_prompt_keys()
        self._fetch = None
        if data.fetch_images:
            self._fetch = functools.lru_cache(_REMEMBERED_URLS)(images.download)
        self._begin_file()
        self._prompt_hashes = array("q")
        self._has_image_key = False
        self._first_unfilled_mark: str | None = None

    def _begin_file(self) -> None:
        """Forget how the last file wrote its labels, since each file has its own conventions."""
        self._commas = labels.DecimalCommas()
        self._indices = labels.ChoiceIndices(self._template)
        self._verdicts = Verdicts(self._data.answer_key)

    def _end_file(self) -> None:
        reason = "that are marked as bad examples, as with `label: false`"
        self._rows.leave_out(self._verdicts.bad_rows(), reason)
        for kind, doubt in {
            "verdict": self._verdicts.doubt(),
            "index": self._indices.doubt(),
        }.items():
            if doubt:
                self._rows.refuse(kind, doubt)

    def _choose_prompt_keys(self) -> tuple[str, ...]:
        named = self._data.prompt_key
        if self._template:
            if named and plain_name(named) not in map(plain_name, self._template.columns):
                raise UserError(
                    f"data.prompt_template does not show data.prompt_key={named}. Add {{{named}}} "
                    "to the template, or unset the key."
                )
            return tuple(self._template.columns)
        if named:
            return (named,)
        if self._reading.form == "demonstrations":
            return (*CHAT_KEYS, *TEXT_KEYS, ALPACA_KEY)
        if self._reading.form == "preferences":  # or the answers' first words would be the prompt
            return (*TEXT_KEYS, *CHAT_KEYS, ALPACA_KEY, "input", "query")
        return (*TEXT_KEYS, *CHAT_KEYS, ALPACA_KEY)

    def add(self, records: Iterable[Record], default_source: str, is_file: bool = True) -> None:
        """Store the rows of one file or in-memory data set, except a file's final totals line."""
        self._begin_file()
        totals: list[Record] = []
        for record in records:
            if all(value is None for value in record.cells.values()):
                continue
            if is_file and labels.is_total(record, needs_figure=self._reading.form == "columns"):
                totals.append(record)
                continue
            for example in [*totals, record]:
                self._store(*self._read(example, default_source))
            totals.clear()
        self._end_file()
        for record in totals:
            try:
                row, _ = self._read(record, default_source)
            except UserError:  # it need not have a prompt or a label
                row = Row(len(self._rows), [], None, default_source, {}, record.where)
            self._store(row, "that hold a table's totals")

    def finish(self, checks_image_key: bool) -> None:
        """Finish reading a data set: run the checks that need all rows, and add their notes."""
        rows = self._rows
        if self._first_unfilled_mark and rows.has_images:
            raise UserError(
                f"{self._first_unfilled_mark}: the text has an {pictures.TAG} mark, and no image "
                "for it"
            )
        if checks_image_key and self._data.image_key and not self._has_image_key and rows:
            self._rows.refuse(
                "image_key",
                f"data.image_key={self._data.image_key}: no row has an image in such a column. "
                f"The rows have: {', '.join(map(str, rows.columns)):.300}.",
            )
        distinct = len(np.unique(self._prompt_hashes))
        if distinct < len(self._prompt_hashes):
            count = len(self._prompt_hashes)
            rows.notes["repeats"] = f"{count} rows have only {distinct} distinct prompts"

    def _store(self, row: Row, why_left_out: str | None) -> None:
        limits.check_depth([row.messages, row.ground_truth, row.extra_info, row.record], row.where)
        self._rows.append(row, why_left_out)
        texts = ascii([message["content"] for message in row.written])
        self._rows.checksum = zlib.crc32(texts.encode(), self._rows.checksum)
        if not why_left_out:
            self._prompt_hashes.append(row.prompt_hash)
        if not self._first_unfilled_mark and any(map(pictures.has_tag, row.messages)):
            self._first_unfilled_mark = row.where

    def _read(self, record: Record, default_source: str) -> tuple[Row, str | None]:
        """Convert a raw record to a data row, and give the reason if the row must be skipped."""
        source = str(record.get("data_source") or default_source)
        row = Row(len(self._rows), [], None, source, {}, record.where, record=record.cells)
        if source in self._data.skip_sources:
            row.record = {}
            return row, "whose data_source is in data.skip_sources"
        if self._data.train_sources and source not in self._data.train_sources:
            raise UserError(
                f"{record.where}: the data_source {source!r:.100} is in neither data.train_sources "
                "nor data.skip_sources. Add it to one of them."
            )
        row.is_columnar = record.is_columnar
        image_key = self._data.image_key
        self._has_image_key |= bool(image_key and not is_blank(record.peek(image_key)))
        read_messages = {
            "prompts": self._read_question,
            "columns": self._read_question,
            "demonstrations": self._read_demonstration,
            "preferences": self._read_preference,
        }[self._reading.form]
        with images.naming_the_place(record.where):
            prompt = read_messages(row, record)
        row.tools = self._read_tools(record)
        row.template_kwargs = self._read_template_kwargs(record)
        self._add_system_prompt(row, record)
        if self._reading.has_answers:
            why_left_out = self._why_not_trained(row, record)
        else:
            why_left_out = self._read_label(row, record)
        if self._reading.form != "columns" and not why_left_out:
            prompt_key = prompt.key if prompt else "chosen"
            check_unread(self._rows, record, row.messages, prompt_key, bool(self._template))
        return row, why_left_out

    # The messages. Each of these fills `row.messages` and `row.written`.

    def _images(self, record: Record) -> RowImages:
        return RowImages(record, self._data.image_key, self._fetch)

    def _prompt(self, record: Record, row_images: RowImages) -> Prompt:
        keys = self.prompt_keys
        prompt = conversations.read_prompt(record, keys, self._template, row_images.read)
        if prompt is None:
            raise record.missing(keys, "data.prompt_key or data.prompt_template")
        return prompt

    def _read_question(self, row: Row, record: Record) -> Prompt | None:
        row_images = self._images(record)
        try:
            prompt = self._prompt(record, row_images)
            if prompt.messages[-1]["role"] == "assistant" and not self._data.continue_final_message:
                raise UserError(
                    f"{record.where}: the prompt ends with the assistant's message, so the model "
                    "would read the answer. Remove that message, or if the model should go on from "
                    "it, set data.continue_final_message=true."
                )
        except UserError:
            if self._reading.form != "columns" or self._data.prompt_key or self._template:
                raise
            # Whatever such a column holds, it is for the environment or the agent to read.
            row.written = _as_written(record.get(*self.prompt_keys), [])
            return None
        row.messages = row_images.attach(prompt.messages)
        row.written = _as_written(prompt.cell, row.messages)
        row.is_text = prompt.is_text
        questions = [message for message in row.messages if message["role"] == "user"]
        if questions and all(map(is_empty, questions)) and self._reading.form == "prompts":
            self._rows.refuse("empty", f"{record.where}: the user's message is empty. Fix the row.")
        return prompt

    def _read_demonstration(self, row: Row, record: Record) -> Prompt:
        row_images = self._images(record)
        prompt = self._prompt(record, row_images)
        messages = conversations.read_demonstration(prompt, record, self._data, row_images.read)
        try:
            messages = with_reasoning(messages, record)
        except ValueError as error:
            self._rows.refuse("reasoning", f"{record.where}: {error}")
        row.messages = row_images.attach(messages)
        row.written = _as_written(None, row.messages)
        return prompt

    def _read_preference(self, row: Row, record: Record) -> Prompt | None:
        # Each of the three columns may repeat the prompt, with its places for the row's images.
        row_images = self._images(record)
        prompt = None
        if self._data.prompt_key or self._template or record.first_key(self.prompt_keys):
            prompt = self._prompt(record, row_images)
        chosen_images = self._images(record)
        chosen = conversations.read_answer(record, "chosen", chosen_images.read)
        rejected = conversations.read_answer(record, "rejected", self._images(record).read)
        explicit = prompt.messages if prompt else []
        if explicit == chosen:  # a column `messages` that is a copy of the chosen conversation
            explicit = []
        asked, chosen, rejected = conversations.split_preference(
            explicit, chosen, rejected, record.where
        )
        asked = (row_images if asked is explicit else chosen_images).attach(asked)
        no_answer = [{"role": "assistant", "content": ""}]
        row.messages = with_completion(asked, chosen or no_answer)
        row.rejected = with_completion(asked, rejected or no_answer)
        row.written = _as_written(None, row.messages + row.rejected)
        return prompt

    def _add_system_prompt(self, row: Row, record: Record) -> None:
        key = record.first_key(["system", "system_prompt"])
        own = key and record.peek(key)
        system = own if isinstance(own, str) and own.strip() else self._data.system_prompt
        if row.is_text and self._data.raw_text_prompts:
            if system or pictures.sources_in(row.messages):
                raise UserError(
                    f"{row.where}: with data.raw_text_prompts there is no place for a system "
                    "prompt or an image"
                )
            row.messages = [row.messages[0] | {RAW: True}]
            return
        row.messages = with_system_prompt(row.messages, system)
        if row.rejected:
            row.rejected = with_system_prompt(row.rejected, system)
        if key and row.messages and row.messages[0]["content"] == own:  # or its own message wins
            record.get(key)

    # The other columns.

    def _read_tools(self, record: Record) -> list[dict[str, Any]] | None:
        try:
            return tool_schemas(structured(record.get_clean("tools")))
        except (ValueError, RecursionError) as error:
            is_for_code = self._reading.form == "columns" or "tools" in self._reading.named_columns
            has_schemas = "{" in str(record.peek("tools"))  # and not just the tools' names
            if self._reading.has_answers or (has_schemas and not is_for_code):
                self._rows.refuse("tools", f"{record.where}: {error}")
            elif not is_for_code:
                note = f"{record.where}: the model is shown no tools: {error}"
                self._rows.notes.setdefault("tools", note)
            return None

    def _read_template_kwargs(self, record: Record) -> dict[str, Any] | None:
        variables = structured(record.get_clean("chat_template_kwargs"))
        if is_blank(variables):
            return None
        if isinstance(variables, dict):
            return variables
        self._rows.refuse(
            "chat_template_kwargs",
            f"{record.where}: chat_template_kwargs must be an object, such as "
            f'{{"enable_thinking": false}}, not {variables!r:.60}',
        )
        return None

    def _read_label(self, row: Row, record: Record) -> str | None:
        """Read a row's label and other reward inputs. Return why the row is skipped, if it is."""
        shown = set(record.read_columns)
        record.read_columns.clear()
        label = labels.read_label(record, self._data.answer_key, self._reading.needs_label)
        if self._template and not self._data.answer_key and shown & record.read_columns:
            raise UserError(
                f"{record.where}: data.prompt_template would show the model its label, the column "
                f"{min(record.read_columns)}. Write a brace that is text twice, or name the "
                "label's column in data.answer_key."
            )
        record.read_columns |= shown
        extra = record.get("extra_info")
        is_null = record.cells.get("extra_info", {}) is None  # verl passes a null on
        row.extra_info = {} if extra is None and not is_null else structured(extra)
        row.ground_truth = label
        if not self._reading.why_unfit or label is None:
            return None
        limits.check_depth([label], record.where)
        row.ground_truth = self._commas.with_point(self._indices.as_letter(label, record), record)
        if self._commas.doubt:
            self._rows.refuse("decimal mark", self._commas.doubt)
        unfit = self._reading.why_unfit(row.ground_truth)
        if not unfit:
            return None
        return (
            f"whose label is {unfit}, which the math reward cannot check (to train on them, set "
            "reward.function or data.answer_key)"
        )

    def _why_not_trained(self, row: Row, record: Record) -> str | None:
        """Return why the answers in a row for SFT or DPO must not be trained, or None."""
        for messages in filter(None, [row.messages, row.rejected]):
            answers = [m for index, m in enumerate(messages) if is_trained(messages, index)]
            if not answers:
                return "that have no answer to train, so that there is nothing to learn"
            if any(map(is_empty, answers)):
                return "whose answer is empty"
        if row.messages == row.rejected:
            return "whose chosen and rejected answers are the same"
        if row.rejected is None:
            self._verdicts.add(row.number, record, answers[-1]["content"])
        return None


def _as_written(cell: Any, messages: Messages) -> Messages:
    """Return a prompt's messages for fingerprints: as the file has them, or else normalised."""
    parsed = structured(cell)
    is_plain = isinstance(parsed, list) and all(map(is_message, parsed))
    if is_plain and not pictures.sources_in(messages):
        return list(parsed)
    # The paths of images change when the data's folder moves, so they stay out of fingerprints.
    return [pictures.without_images(message) for message in messages]
