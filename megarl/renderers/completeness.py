"""Checks that a chat template's output omits no part of the conversation that it was given.

Two comparisons make the check. A copy of the conversation with a unique word in place of each text
shows that every part is written, since a short text such as "4" might be found by chance. The real
texts then show that the template has not cut any of them.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from megarl.renderers import pictures
from megarl.renderers.messages import Message, Messages
from megarl.renderers.reasoning import THINK, reasoning_and_text
from megarl.renderers.template import ChatTemplate, Tools

_OTHER_TEXTS = ("function_calls", "functions")  # the fields in which OLMo 3's data has its tools
# Templates trim and indent text, and write it with JSON's or Python's escapes.
_LAYOUT = re.compile(r"\\+(?:u00[0-9a-f]{2}|[nrtbf])?|[\s\x00-\x1f]")
_SWITCH = re.compile(r"/\w+")  # such as /no_think, which a template may read and then remove


class Omission(ValueError):
    """This error says which part of a conversation the chat template would drop."""


def with_unique_words(messages: Messages) -> Messages:
    """Return a conversation of the same structure, with a unique word in place of each text."""
    words = (f"x7word{number}x" for number in itertools.count())
    return [_with_unique_words(message, words) for message in messages]


def _with_unique_words(message: Message, words: Iterator[str]) -> Message:
    thought, text = reasoning_and_text(message)
    pieces = [next(words) if piece.strip() else "" for piece in _between_images(message, text)]
    copy = message | {"content": pictures.MARK.join(pieces)}
    if message.get("reasoning_content"):
        copy["reasoning_content"] = next(words)
    elif thought:
        copy["content"] = THINK.open + next(words) + THINK.close + copy["content"]
    if "images" in message:
        copy["images"] = [""] * len(message["images"])
    if "tool_calls" in message:
        copy["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"key": next(words)}}}
            for call in message["tool_calls"]
        ]
    return copy | {key: next(words) for key in _OTHER_TEXTS if message.get(key)}


def check_conversation(template: ChatTemplate, messages: Messages, tools: Tools, text: str) -> None:
    """Raise unless the rendered `text` has every tool, message text, tool call and image.

    Reasoning may be missing: models are trained to read their earlier turns without it.
    """
    search = _Search(text, template.source)
    for number, message in enumerate(messages, 1):
        for name, part in _parts(message):
            if not search.finds(part):
                raise Omission(
                    f"it leaves out {name} of message {number}, whose role is "
                    f"{message['role']!r:.30}"
                )
    for tool in tools or ():
        if not search.finds(tool["function"]["name"]):
            raise Omission(f"it leaves out the tool {tool['function']['name']!r:.60}")
    images = len(pictures.sources_in(messages))
    if images and template.image_token and text.count(template.image_token) < images:
        raise Omission("it leaves out an image")


def has_whole_turn(template: ChatTemplate, message: Message, text: str) -> bool:
    """Return whether the text of a turn holds a message's reasoning, and after it all the rest."""
    thought, _ = reasoning_and_text(message)
    _, found, rest = text.partition(thought.strip()) if thought.strip() else ("", True, text)
    search = _Search(rest, template.source)
    return bool(found) and all(search.finds(part) for _, part in _parts(message))


def check_characters(template: ChatTemplate, messages: Messages) -> None:
    """Raise if the tokenizer would drop a character of a message, or read it as unknown."""
    for number, message in enumerate(messages, 1):
        character = template.vocabulary.lost_character(all_text(message))
        if character:
            raise Omission(
                f"the model's tokenizer has no token for {character!r} (U+{ord(character):04X}) in "
                f"message {number}, so the model would not see it. Replace that character"
            )


def all_text(message: Message) -> str:
    """Return a message's reasoning, text and tool call arguments, joined by line breaks."""
    thought, _ = reasoning_and_text(message)
    return "\n".join([thought, *(part for _, part in _parts(message))])


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    """Yield each text of a message that must reach the model, with a label for error messages."""
    _, text = reasoning_and_text(message)
    for piece in _between_images(message, text):
        yield "the text", piece
    for call in message.get("tool_calls", ()):
        yield "a tool call", call["function"]["name"]
        for value in _values(call["function"]["arguments"]):
            yield "a tool call's arguments", value
    for key in _OTHER_TEXTS:
        if isinstance(message.get(key), str):
            yield f"the field `{key}`", message[key]


def _between_images(message: Message, text: str) -> list[str]:
    return text.split(pictures.MARK) if "images" in message else [text]


def _values(arguments: Any) -> Iterator[str]:
    """Yield the keys, texts and numbers of a JSON value. Templates respell true and null."""
    if isinstance(arguments, dict):
        arguments = [*arguments, *arguments.values()]
    if isinstance(arguments, list):
        for item in arguments:
            yield from _values(item)
    elif arguments is not None and not isinstance(arguments, bool):
        yield str(arguments)


class _Search:
    """Searches a chat template's output for texts, ignoring whitespace and escapes."""

    def __init__(self, text: str, template_source: str) -> None:
        self._text = text
        self._source = template_source
        self._bare: str | None = None  # made only if a plain search fails

    def finds(self, part: str) -> bool:
        part = part.strip()
        if part in self._text:
            return True
        if self._bare is None:
            self._bare = _LAYOUT.sub("", self._text)
        unswitched = _SWITCH.sub(lambda word: "" if word[0] in self._source else word[0], part)
        spellings = (part, json.dumps(part)[1:-1], repr(part)[1:-1], unswitched)
        return any(_LAYOUT.sub("", spelling) in self._bare for spelling in spellings)
