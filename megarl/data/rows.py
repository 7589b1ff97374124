"""Turns records, from files or from a script, into rows: a prompt or conversation, and a label."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from megarl.config import AlgorithmConfig, DataConfig, RewardConfig
from megarl.data import conversations, limits
from megarl.data.columns import first_present, missing, structured
from megarl.data.media import RowImages
from megarl.data.readers import find_files, find_sources, read_records
from megarl.data.store import Row, Rows
from megarl.images import is_picture, naming_the_place
from megarl.renderers import pictures
from megarl.renderers.messages import RAW, Messages, tool_schemas, with_system_prompt, without_nulls
from megarl.tasks.math.labels import why_unfit
from megarl.utils.errors import UserError
from megarl.utils.user_code import GIVEN_OBJECT

PROMPT_KEYS = ("prompt", "question", "problem", "messages", "conversations")
ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
CONVERSATION_KEYS = ("messages", "conversations", "prompt", "question", "problem")

# What each row must hold: a prompt, a prompt and its label, for SFT the assistant's turns too, or
# for an environment class or an agent just any columns.
Need = Literal["prompt", "label", "demonstration", "columns"]
TRAIN, VALIDATION = "data.train_files", "data.val_files"
# A record with its place, its default `data_source`, and the file that holds it, if one does.
_Found = tuple[str, str, str | None, Any]


def need_of(algorithm: AlgorithmConfig, reward: RewardConfig, is_stateful: bool = False) -> Need:
    """`is_stateful` says that there is an environment class or an agent."""
    if not algorithm.generates:
        return "demonstration"
    if is_stateful and not (reward.is_math and reward.add_math):
        return "columns"
    return "label" if algorithm.uses_rewards and reward.is_math else "prompt"


def read_data(
    data: DataConfig,
    need: Need,
    given: Mapping[str, Iterable[Any]] | None = None,
    keeps_columns: bool = False,
) -> dict[str, Rows]:
    """The training rows and the validation rows, by their keys, as far as those are set."""
    named = {TRAIN: data.train_files, VALIDATION: data.val_files}
    return {
        key: read_rows(key, patterns, data, need, (given or {}).get(key), keeps_columns)
        for key, patterns in named.items()
        if patterns
    }


def read_rows(
    key: str,
    patterns: Sequence[str],
    data: DataConfig,
    need: Need,
    given: Iterable[Any] | None = None,
    keeps_columns: bool = False,
) -> Rows:
    """The rows of the files that `key` names, or of the records `given` in their place."""
    default_keys = CONVERSATION_KEYS if need == "demonstration" else PROMPT_KEYS
    prompt_keys = (data.prompt_key,) if data.prompt_key else default_keys
    rows = Rows()
    if given is None:
        records = _from_files(rows, key, patterns, prompt_keys, data.encoding, need != "columns")
    else:
        records = _from_script(name := key.removeprefix("data.").replace("files", "data"), given)
        rows.starts.append(0)
    unfilled = None  # the first row that has an <image> mark and no image for it
    for where, default_source, file, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{where}: expected an object with a prompt, not {record!r:.60}")
        if all(value is None for value in record.values()):
            continue
        prompt = first_present(record, prompt_keys, where)
        if prompt is None and (need != "columns" or data.prompt_key):
            raise missing(where, record, prompt_keys, "data.prompt_key")
        limits.check_depth([prompt], where)
        is_columnar = ".parquet" in file.lower() if file else not isinstance(given, list)
        with naming_the_place(where):
            images = RowImages(record, data, Path(file or "").parent, where)
            row = _row(rows, prompt, record, data, need, where, is_columnar, images)
        unfilled = unfilled or (where if any(map(pictures.has_tag, row.messages)) else None)
        row.side_columns["data_source"] = first_present(record, ["data_source"], where)
        row.data_source = str(row.side_columns["data_source"] or default_source)
        row.columns = record if keeps_columns else {}
        limits.check_depth([row.messages, row.ground_truth, row.extra_info, row.columns], where)
        rows.append(row, why_unfit(row.ground_truth) if need == "label" else None)
    if unfilled and rows.has_images:
        raise UserError(f"{unfilled}: the text has an {pictures.TAG} mark, and no image for it")
    if not rows:
        raise UserError(
            f"{key}: there are no rows in {', '.join(patterns)}"
            if given is None
            else f"{name} has no rows"
        )
    return rows


def _row(
    rows: Rows,
    prompt: Any,
    record: dict[str, Any],
    data: DataConfig,
    need: Need,
    where: str,
    is_columnar: bool,
    images: RowImages,
) -> Row:
    """The next of `rows`. In columnar data a null at any depth only fills up the schema."""
    cleaned = without_nulls if is_columnar else lambda cell: cell
    if need == "demonstration":
        arguments = cleaned(prompt), cleaned(record), data, where, images.read
        messages = images.attach(conversations.demonstration(*arguments))
        label, extra, written = None, {}, list(map(pictures.without_images, messages))
    else:
        label = _label(record, data.answer_key, need == "label", where)
        try:
            messages = conversations.prompt_messages(cleaned(prompt), data, where, images.read)
        except UserError:
            if need != "columns" or data.prompt_key:
                raise
            messages = []  # whatever the column is, it is for the class or the agent to read
        messages = images.attach(messages) if messages else []
        written, extra = conversations.as_written(prompt, messages), _extra_info(record, where)
    system, tools = conversations.system_of(record, where), None
    try:
        tools = tool_schemas(structured(cleaned(first_present(record, ["tools"], where))))
    except (ValueError, RecursionError) as error:
        if need == "demonstration":
            raise UserError(f"{where}: {error}") from None
        if need != "columns":
            rows.notes.setdefault("tools", f"note: {where}: the model is shown no tools: {error}")
    is_text = need != "demonstration" and bool(messages) and isinstance(structured(prompt), str)
    messages = _shown(messages, is_text, system, data, where)
    row = Row(len(rows), messages, label, "", extra, where, tools, {}, written, {"system": system})
    row.is_text = is_text
    return row


def _shown(
    messages: Messages, is_text: bool, system: str | None, data: DataConfig, where: str
) -> Messages:
    if not (is_text and data.raw_text_prompts):
        return with_system_prompt(messages, system or data.system_prompt)
    if system or data.system_prompt or pictures.sources_in(messages):
        raise UserError(
            f"{where}: with data.raw_text_prompts there is no place for a system prompt or an image"
        )
    return [messages[0] | {RAW: True}]


def rows_of_prompts(prompts: Iterable[Any], data: DataConfig) -> Rows:
    """For `Policy.generate`, whose prompts are texts or lists of messages."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise UserError(f"prompts must be a list of texts or of conversations, not {prompts!r:.60}")
    rows = Rows()
    for index, prompt in enumerate(prompts):
        where = f"prompts[{index}]"
        with naming_the_place(where):
            read_image = RowImages({}, data, Path(), where).read
            written = conversations.prompt_messages(prompt, data, where, read_image)
        messages = _shown(written, isinstance(prompt, str), None, data, where)
        columns = {"prompt": prompt}
        rows.append(Row(index, messages, None, "prompts", {}, where, None, columns, written))
    return rows


def _from_files(
    rows: Rows,
    key: str,
    patterns: Sequence[str],
    prompt_keys: Sequence[str],
    encoding: str | None,
    needs_prompt: bool,
) -> Iterator[_Found]:
    if GIVEN_OBJECT in patterns:
        raise UserError(f"{key} was an argument of megarl.train. Pass it again, or set the key.")
    find_sources(key, patterns)  # a missing file shows before any is read
    for pattern in patterns:
        rows.starts.append(len(rows))
        for file, default_source in find_files(key, [pattern]):
            for place, record in read_records(file, prompt_keys, encoding, needs_prompt):
                yield f"{file}, {place}", default_source, file, record


def _from_script(name: str, given: Iterable[Any]) -> Iterator[_Found]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UserError(
            f"{name} must be a list of dicts or one split of a datasets.Dataset, "
            f"not a {type(given).__name__}. Files go in the config."
        )
    for index, record in enumerate(given):
        yield f"{name}[{index}]", name, None, _plain(record)


def _plain(value: Any) -> Any:
    """pandas and NumPy put arrays and scalars of their own where a file has lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") and not is_picture(value) else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _label(record: dict[str, Any], answer_key: str | None, is_needed: bool, where: str) -> Any:
    keys = (answer_key,) if answer_key else ANSWER_KEYS
    label = first_present(record, keys, where)
    if (is_needed and label in (None, "", [])) or (label is None and answer_key):
        raise missing(where, record, keys, "data.answer_key")
    return label


def _extra_info(record: dict[str, Any], where: str) -> Any:
    extra = first_present(record, ["extra_info"], where)
    is_null = record.get("extra_info", {}) is None  # as verl, which passes it on
    return {} if extra is None and not is_null else structured(extra)
