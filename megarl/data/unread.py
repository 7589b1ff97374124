"""Finds columns that belong to a row's question, and that the model would not see."""

import re
from collections.abc import Sequence
from typing import Any

from megarl.data import limits
from megarl.data.columns import Record, as_list, is_blank, plain_name, structured
from megarl.data.media import holds_image
from megarl.data.store import Rows
from megarl.renderers.messages import Messages
from megarl.renderers.pictures import sources_in

# The names that published data sets use, by where a prompt would have them.
_BEFORE = re.compile(
    r"instructions?|history|(\w+_)?(context|passage|article|paragraph|document)s?(_text)?"
    r"|story|background|premise|scenario|dialogue|table|(db_|database_)?schema|(pre|post)_text"
    r"|excerpts?|ctxs|(reference|source|input)_text|(context|passage|document|paragraph)_?\d"
)
_AFTER = re.compile(
    r"(question_)?body|input|hypothesis|(answer_|multiple_)?(choices|options)|candidates|endings"
    r"|starter_code|code_context|function_signature|(choice|option)s?_(list|texts?)|mc[12]_targets"
)
_ONE_CHOICE = re.compile(r"(option|choice|ending)_?([a-j]|\d\d?)|answer_?[a-e]|op[a-e]|sol[12]")
_CHOICE_LABEL = re.compile(r"\(?[A-Ja-j] ?[).:] ?")
# A question may also point at a column of any other name, as in "what does this letter ask for".
_POINTERS = "following|above|given|attached|provided|this|these|(?:to|on|in|from|of|does) the"
_NO_INPUT = re.compile(r".*(answer|solution|response|output|explanation|reasoning|test|source)s?")
_LONGEST_BARE_QUESTION = 300
_FEWEST_WORDS = 5
_BODY_KEYS = ("text", "content", "contents", "sentences", "paragraph_text", "choices")
_LONGEST_WORD = 20


def check_unread(
    rows: Rows, record: Record, messages: Messages, prompt_key: str, has_template: bool
) -> None:
    """Refuse a record whose question would lose a column, and note its other unread columns.

    Args:
        messages: what the model is shown of the record.
        has_template: `data.prompt_template` is set, with which the user has said what to show.
    """
    named = rows.reading.named_columns
    read = record.read_columns | named
    extra_info = structured(record.peek("extra_info"))
    if isinstance(extra_info, dict):  # a reward in verl's form reads a column's copy there
        read |= {name for name in extra_info if f"extra_info.{name}" in named}
    unread = [
        name for name, cell in record.cells.items() if name not in read and not is_blank(cell)
    ]
    lost = _lost_parts(record, unread, messages)
    images = []
    if not sources_in(messages):
        images = [column for column in unread if holds_image(column, record.cells[column])]
    if not rows.reading.passes_columns:  # or a reward may read them in a way that does not show
        rows.unread |= dict.fromkeys(c for c in unread if c in lost or not _is_part(c, record))
    if lost and not has_template:
        rows.refuse("unread", _describe_lost(record, prompt_key, lost))
    if images and not has_template:
        rows.refuse(
            "image",
            f"{record.where}: the model would not see the image in the column {images[0]}. Set "
            f"data.image_key={images[0]}, or for the text alone "
            f"data.prompt_template='{{{prompt_key}}}'.",
        )


def _lost_parts(record: Record, unread: Sequence[str], messages: Messages) -> list[str]:
    """Return those unread columns that are part of the question, and whose text no message has."""
    parts = [c for c in unread if _is_part(c, record) or _is_pointed_at(c, record, messages)]
    if not parts:
        return []
    shown = _squeezed(" ".join(m["content"] for m in messages if m["role"] != "assistant"))
    lost = []
    for column in parts:
        limits.check_depth([structured(record.cells[column])], record.where)
        if not all(_is_within(text, shown) for text in _texts(record.cells[column])):
            lost.append(column)
    if any(_is_choice(column, record) for column in lost):  # choices make sense only together
        lost = [column for column in parts if column in lost or _is_choice(column, record)]
    return lost


def _describe_lost(record: Record, prompt_key: str, lost: Sequence[str]) -> str:
    """Write the message that refuses a row, with a `data.prompt_template` that would read it."""
    before = [c for c in lost if _BEFORE.fullmatch(plain_name(c)) or not _is_part(c, record)]
    template = "".join(f"{{{column}}}\\n\\n" for column in before) + f"{{{prompt_key}}}"
    if "input" in record.read_columns and prompt_key != "input":  # Alpaca's
        template += "\\n\\n{input}"
    choices = 0
    for column in lost:
        if _is_choice(column, record):
            template += f"\\n{chr(ord('A') + choices)}. {{{column}}}"
            choices += 1
        elif column not in before:
            template += f"\\n{{{column}}}"
    return (
        f"{record.where}: the model would be asked without {' and '.join(lost)}, which the prompt "
        f"does not hold and nothing else reads. Set data.prompt_template='{template}' to show "
        "it, or leave it out of the template to ask without it."
    )


def _is_part(column: str, record: Record) -> bool:
    if _is_choice(column, record):
        return True
    name = plain_name(column)
    if not _BEFORE.fullmatch(name) and not _AFTER.fullmatch(name):
        return False
    value = record.cells[column]
    is_number = isinstance(value, int | float) or (isinstance(value, str) and value.isdigit())
    return name == "input" or not is_number  # such as a paragraph's number


def _is_pointed_at(column: str, record: Record, messages: Messages) -> bool:
    """Return whether a short question speaks of a column's text, and quotes no text of its own."""
    text = record.cells[column]
    questions = [message["content"].strip() for message in messages if message["role"] == "user"]
    if not isinstance(text, str) or len(questions) != 1:
        return False
    question = questions[0]
    name = plain_name(column).replace("_", " ")
    if len(question) > _LONGEST_BARE_QUESTION or name not in question.casefold():
        return False
    if re.search(r'[\n"\u201c`$]|:\s*\S', question) or _NO_INPUT.fullmatch(name):
        return False
    if len(text.split(maxsplit=_FEWEST_WORDS)) < _FEWEST_WORDS or question in text:
        return False  # a topic's name, or a copy of the whole row such as Alpaca's `text`
    name = re.escape(name)
    return bool(re.search(rf"(?i)\b(({_POINTERS}) {name}|the {name} (above|below))\b", question))


def _is_choice(column: str, record: Record) -> bool:
    """Return whether a column holds one of several answer choices, such as `option_a` or `A`."""
    if column in tuple("ABCDEFGHIJ"):
        return "A" in record.cells and "B" in record.cells
    return bool(_ONE_CHOICE.fullmatch(plain_name(column)))


def _texts(value: Any) -> list[str]:
    """Return the texts in a cell, without the labels, ids and scores that stand beside them."""
    value = as_list(structured(value))
    if isinstance(value, dict):
        body = next((key for key in _BODY_KEYS if key in value), None)
        value = [value[body]] if body else list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value if item is not None for text in _texts(item)]
    label = _CHOICE_LABEL.match(str(value))
    return [str(value)[label.end() if label else 0 :]]


def _is_within(text: str, shown: str) -> bool:
    text = _squeezed(text)
    if len(text) > _LONGEST_WORD or not text.isascii() or not text.isalnum():
        return text in shown
    return bool(re.search(rf"(?a)\b{text}\b", shown))  # a choice "1" is not in "12"


def _squeezed(text: str) -> str:
    return " ".join(text.split())
