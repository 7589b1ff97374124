"""Finds a record's images: in a column, or in the parts of its messages."""

import ast
import contextlib
import os
import re
from pathlib import Path
from typing import Any

from megarl import images
from megarl.config import DataConfig
from megarl.data.columns import first_present
from megarl.renderers import pictures
from megarl.renderers.messages import Messages
from megarl.utils.errors import UserError

_IMAGE_KEYS = ("images", "image")
_REFUSED_KEYS = ("videos", "video", "audios", "audio")
_IS_IMAGE = re.compile(r"(?i)^(data|https?|file):|\.(png|jpe?g|webp|gif|bmp|tiff?)\s*$|^.{256}")


class RowImages:
    """The images of one record. Its paths count from `folder`."""

    def __init__(self, record: dict[str, Any], data: DataConfig, folder: Path, where: str) -> None:
        self._folder, self._may_fetch = folder, data.fetch_images
        for key in _REFUSED_KEYS:
            if _listed(first_present(record, [key], where)):
                raise UserError(
                    f"{where}: the row has {key}, and megarl reads only text and images. To train "
                    "without them, remove the column."
                )
        columns = {key: _listed(first_present(record, [key], where)) for key in _IMAGE_KEYS}
        columns["image"] = list(filter(self._is_image, columns["image"]))
        if (own := data.image_key) and (named := _listed(first_present(record, [own], where))):
            columns = {own: named}
        if len(filled := [column for column in columns.values() if column]) > 1:
            raise UserError(f"{where}: the row has both image and images. Set data.image_key.")
        self._unplaced: list[Any] = filled[0] if filled else []

    def read(self, part: Any) -> str:
        """The source of a message's image. As in TRL, a bare part takes the column's next."""
        if isinstance(part, dict) and all(
            value is None or key in ("type", "index", "text") for key, value in part.items()
        ):
            if not self._unplaced:
                raise images.BadImage("the messages have more image parts than the row has images")
            part = self._unplaced.pop(0)
        source = images.source_of(part, self._folder, self._may_fetch)
        if not source.startswith("data:") and not os.path.isfile(source):
            raise images.BadImage(f"there is no image file {source:.300}")
        return source

    def attach(self, messages: Messages) -> Messages:
        """Add those of the column's images that no part has taken."""
        unplaced, self._unplaced = self._unplaced, []
        sources = list(map(self.read, unplaced))
        if (own := pictures.sources_in(messages)) and not any(map(pictures.has_tag, messages)):
            if sources and sources != own:  # some data has each image in both places
                raise images.BadImage(
                    f"the messages have no place for {len(sources)} of its images"
                )
            return messages
        return pictures.attached(messages, sources)

    def _is_image(self, value: Any) -> bool:
        """In data for code agents, `image` names a container."""
        if not isinstance(value, str):
            return True
        return bool(_IS_IMAGE.search(value)) or os.path.isfile(self._folder / value)


def _listed(cell: Any) -> list[Any]:
    """A table's cell may hold a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip().replace("\\/", "/"))
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if not _is_empty(item)]


def _is_empty(item: Any) -> bool:
    if isinstance(item, dict):
        return all(value is None for value in item.values())
    return item is None or (isinstance(item, str) and not item.strip())
