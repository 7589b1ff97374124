"""Finds a record's images, in its columns or in the parts of its messages."""

import ast
import contextlib
import os
import re
from typing import Any

from megarl import images
from megarl.data.columns import Record, is_blank, plain_name
from megarl.renderers import pictures
from megarl.renderers.messages import Messages
from megarl.utils.errors import UserError

_REFUSED_KEYS = ("videos", "video", "audios", "audio")
_IMAGE_FILE = r"\.(png|jpe?g|webp|gif|bmp|tiff?)\s*$"
_IS_IMAGE = re.compile(rf"(?i)^(data|https?|file):|{_IMAGE_FILE}|^.{{256}}")
_IMAGE_COLUMN = re.compile(r"(?:^|_)(image|img|picture|photo|figure|diagram|screenshot)")
# MMMU's form: the columns image_1, image_2 and so on, and the marks <image 1>, <image 2>.
_NUMBERED_COLUMN = re.compile(r"image_?(\d{1,3})")
_NUMBERED_MARK = re.compile(r"<image[ _]?(\d{1,3})>")


class RowImages:
    """Assigns the images in a row's columns to the image placeholders in its messages.

    Args:
        image_key: the column that the user names in `data.image_key`.
        fetch: downloads a URL. Without it, URLs are refused.
    """

    def __init__(self, record: Record, image_key: str | None, fetch: images.Fetch | None) -> None:
        self._folder = record.folder
        self._fetch = fetch
        for key in _REFUSED_KEYS:
            if _listed(record.peek(key)):
                raise UserError(
                    f"{record.where}: the row has {key}, and megarl reads only text and images. To "
                    "train without them, remove the column."
                )
        self._numbered: dict[int, Any] = {}
        self._unplaced = _listed(record.get(image_key)) if image_key else []
        if image_key and self._unplaced and not _NUMBERED_COLUMN.fullmatch(plain_name(image_key)):
            return
        several = _listed(record.get("images"))
        single = list(filter(self._is_image, _listed(record.get("image"))))
        if several and single:
            raise UserError(
                f"{record.where}: the row has both image and images. Set data.image_key."
            )
        self._unplaced = several or single
        for column in record.cells:
            numbered = _NUMBERED_COLUMN.fullmatch(plain_name(column))
            if numbered and not several and not is_blank(record.peek(column)):
                self._numbered[int(numbered[1])] = record.get(column)
        self._unplaced += [self._numbered[number] for number in sorted(self._numbered)]

    def read(self, part: Any) -> str:
        """Return the path or data URL of an image in a message's content parts.

        As in TRL, a part without data takes the row's next image.
        """
        if _is_bare_part(part):
            if not self._unplaced:
                raise images.BadImage("the messages have more image parts than the row has images")
            part = self._unplaced.pop(0)
        source = images.source_of(part, self._folder, self._fetch)
        if not source.startswith("data:") and not os.path.isfile(source):
            raise images.BadImage(f"there is no image file {source:.300}")
        return source

    def attach(self, messages: Messages) -> Messages:
        """Add to a row's messages those of its images that no content part has referred to."""
        unplaced = self._unplaced
        self._unplaced = []
        if self._numbered and unplaced:
            messages, unplaced = self._at_numbered_marks(messages, unplaced)
        sources = [self.read(image) for image in unplaced]
        in_parts = pictures.sources_in(messages)
        if not in_parts or any(map(pictures.has_tag, messages)):
            return pictures.attached(messages, sources)
        if sources and sources != in_parts:  # some data has each image in both places
            raise images.BadImage(f"the messages have no place for {len(sources)} of its images")
        return messages

    def _at_numbered_marks(
        self, messages: Messages, unplaced: list[Any]
    ) -> tuple[Messages, list[Any]]:
        """Replace marks such as <image 2> by plain ones, and put the images in their order."""
        asked = [index for index, message in enumerate(messages) if message["role"] != "assistant"]
        marks = [int(n) for i in asked for n in _NUMBERED_MARK.findall(messages[i]["content"])]
        if not marks:
            return messages, unplaced
        for number in marks:
            if number not in self._numbered:
                raise images.BadImage(f"the text has <image {number}>, and no image_{number}")
        marked = [self._numbered[number] for number in marks]
        unmarked = [image for image in unplaced if not any(image is other for other in marked)]
        messages = list(messages)
        opening = pictures.TAG * len(unmarked)
        for index in asked:
            text, count = _NUMBERED_MARK.subn(pictures.TAG, messages[index]["content"])
            if count:
                messages[index] = messages[index] | {"content": opening + text}
                opening = ""
        return messages, unmarked + marked

    def _is_image(self, value: Any) -> bool:
        """Tell a picture from a Docker image's name, which coding data has under `image`."""
        if not isinstance(value, str):
            return True
        return bool(_IS_IMAGE.search(value)) or os.path.isfile(self._folder / value)


def holds_image(column: str, cell: Any) -> bool:
    """Return whether a column of any name holds a picture, or by its name the path of one."""
    value = cell[0] if isinstance(cell, list | tuple) and cell else cell
    is_named_so = bool(_IMAGE_COLUMN.search(plain_name(column)))
    if isinstance(value, str):
        is_path = is_named_so and re.search(rf"(?i)^https?:|{_IMAGE_FILE}", value)
        return bool(is_path) or images.is_encoded_image(value)
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return holds_image("image", value["bytes"] or value["path"])
    return images.is_picture(value) or images.is_encoded_image(value)


def _is_bare_part(part: Any) -> bool:
    """Return whether a content part is an empty image placeholder, like {"type": "image"}."""
    if not isinstance(part, dict):
        return False
    return all(value is None or key in ("type", "index", "text") for key, value in part.items())


def _listed(cell: Any) -> list[Any]:
    """Return the items in a cell, which may be one item, a list, or a list written as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip().replace("\\/", "/"))
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if not is_blank(item)]
