"""Represents images inside chat messages.

A message's content stays a text, with a `MARK` where each image stands, and its `images` are their
sources (see images.py). Only the chat template gets content parts.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from megarl.images import BadImage

Message = dict[str, Any]
MARK = "\ufffc"  # Unicode's object replacement character
TAG = "<image>"  # how verl's and LLaVA's data mark an image
PART_TYPES = ("image", "image_url", "input_image")


def sources_in(messages: Iterable[Message]) -> list[str]:
    """Return the sources of all images in a conversation, in their order."""
    return [source for message in messages for source in message.get("images", ())]


def attached(messages: list[Message], sources: list[str]) -> list[Message]:
    """Put images at a conversation's <image> tags, or else before the user's first message."""
    if not sources:
        return messages
    tags = sum(m["content"].count(TAG) for m in messages if m["role"] != "assistant")
    if not tags:
        roles = [message["role"] for message in messages]
        first = roles.index("user") if "user" in roles else 0
        opened = messages[first] | {"content": TAG * len(sources) + messages[first]["content"]}
        messages = [*messages[:first], opened, *messages[first + 1 :]]
    elif tags != len(sources):
        raise BadImage(f"the text has {tags} {TAG} marks for {len(sources)} images")
    remaining = iter(sources)
    return [_filled(m, remaining.__next__) if has_tag(m) else m for m in messages]


def has_tag(message: Message) -> bool:
    """Return whether a message that may hold images has an <image> tag in its text."""
    return message["role"] != "assistant" and TAG in message["content"]


def _filled(message: Message, next_source: Callable[[], str]) -> Message:
    own = iter(message.get("images", ()))
    text = message["content"] if "images" in message else message["content"].replace(MARK, "")
    marks = re.findall(f"{MARK}|{TAG}", text)
    sources = [next(own) if mark == MARK else next_source() for mark in marks]
    return message | {"content": text.replace(TAG, MARK), "images": sources}


def tagged(message: Message) -> Message:
    """Return a message with an <image> tag for each image, as users' functions get it."""
    if "images" not in message:
        return message
    return message | {"content": message["content"].replace(MARK, TAG)}


def without_images(message: Message, stand_in: str = TAG) -> Message:
    """Return a message with the text `stand_in` in place of each image."""
    if "images" not in message:
        return message
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": message["content"].replace(MARK, stand_in)}


def with_parts(message: Message) -> Message:
    """Return a message whose content is a list of parts, as vision models' templates want it."""
    texts = message["content"].split(MARK) if "images" in message else [message["content"]]
    parts = [{"type": "text", "text": texts[0]}]
    for text in texts[1:]:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    shown = [part for part in parts if part.get("text") != ""]
    return without_images(message) | {"content": shown or parts}
