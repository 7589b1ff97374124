"""Converts users' images of any form to a data URL or a path, and decodes those into pixels.

Such a data URL or absolute path is called an image's source. It is what rows, messages and
sequences hold, so pixels are decoded only where a model reads them.
"""

import base64
import contextlib
import functools
import hashlib
import io
import os
import urllib.parse
import urllib.request
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megarl.utils.errors import UserError

if TYPE_CHECKING:  # reward processes import this file, and should not pay for Pillow
    from PIL.Image import Image

Fetch = Callable[[str], bytes]  # downloads a URL

MOST_PIXELS = 64_000_000
MOST_BYTES = 100_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_BASE64_STARTS = ("iVBORw0KGg", "/9j/", "UklGR", "R0lGOD")  # of PNG, JPEG, WebP and GIF
_FILE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")
_KEYS = ("bytes", "image", "image_url", "url", "base64", "source", "data", "path")
_REMARKS = ("type", "text", "detail", "media_type", "index")  # which do not change the pixels
_FETCH_TIMEOUT_S = 30


class BadImage(ValueError):
    """This error says what is wrong with an image. The caller adds where the image came from."""


@contextlib.contextmanager
def naming_the_place(where: str) -> Iterator[None]:
    """This context manager turns a bad image into a UserError that says where the image is from."""
    try:
        yield
    except BadImage as error:
        raise UserError(f"{where}: {error}") from None


class Facts(NamedTuple):
    """Holds an image's digest and its size in pixels, which decides how many tokens it takes."""

    digest: str  # of the file's bytes
    height: int  # once it stands upright
    width: int


def source_of(value: Any, folder: Path | None = None, fetch: Fetch | None = None) -> str:
    """Return a data URL or an absolute path for an image in any form that megarl reads.

    Args:
        folder: where relative paths start. Without it, paths are refused.
        fetch: downloads http and https URLs. Without it, they are refused.
    """
    if isinstance(value, Mapping):
        given = {key: item for key, item in value.items() if item is not None}
        options = sorted(map(str, given.keys() - {*_KEYS, *_REMARKS}))
        if options:
            raise BadImage(
                f"an image has the option {options[0]}, which megarl does not apply. Remove it; "
                "model.vision sets the size of all images"
            )
        key = next((key for key in _KEYS if key in given), None)
        return source_of(given.get(key), folder, fetch)
    if isinstance(value, bytes | bytearray | memoryview):
        return _data_url(bytes(value))
    if is_picture(value):
        return _data_url(_as_png(value))
    text = str(value).strip() if isinstance(value, str | os.PathLike) else ""
    if not text:
        raise BadImage(f"expected an image, its bytes, its path or a data URL, not {value!r:.60}")
    if text[:5].lower() == "data:":
        return "data:" + text[5:]
    if text.startswith(_BASE64_STARTS):
        return f"data:image/*;base64,{text}"
    if text.lower().startswith(("http://", "https://")):
        if fetch is None:
            raise BadImage(
                f"the image {text:.200} is not fetched. For a data file's URLs, set "
                "data.fetch_images=true"
            )
        return _data_url(fetch(text))
    if folder is None:
        raise BadImage(f"an image must come as a data URL here, not as {text!r:.60}")
    if text.startswith("file://"):
        text = urllib.parse.unquote(text.removeprefix("file://"))
    return os.path.abspath(folder / os.path.expanduser(text.replace("\\", "/")))


def copy_of(value: Any) -> str:
    """Copy an image from the user's code into a data URL, since its file may soon change."""
    source = _data_url(bytes_of(source_of(value, Path())))
    facts(source)  # refuses a damaged image
    return source


def is_picture(value: Any) -> bool:
    """Return whether a value is a Pillow image, or an array of 8-bit RGB or RGBA pixels."""
    if any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__):
        return True
    is_bytes = hasattr(value, "__array_interface__") and str(value.dtype) == "uint8"
    return is_bytes and value.ndim == 3 and value.shape[2] in (3, 4)


def is_encoded_image(value: Any) -> bool:
    """Return whether a value begins like an image file's bytes, their base64 or their data URL."""
    if isinstance(value, str):
        return value.startswith(("data:image/", *_BASE64_STARTS))
    return isinstance(value, bytes) and value.startswith(_FILE_STARTS)


def bytes_of(source: str) -> bytes:
    """Return the bytes of the image file that a data URL holds or a path names."""
    try:
        if source.startswith("data:"):
            data = base64.b64decode(urllib.parse.unquote(source.partition(",")[2]) + "==")
        else:
            with open(source, "rb") as file:
                data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise BadImage(
            f"cannot read {_named(source)}: {getattr(error, 'strerror', error)}"
        ) from None
    if len(data) > MOST_BYTES:
        raise BadImage(f"{_named(source)} has over {MOST_BYTES:,} bytes")
    return data


def digest_of(source: str) -> str:
    return hashlib.blake2b(bytes_of(source), digest_size=16).hexdigest()


def facts(source: str) -> Facts:
    """Return an image's digest and size. A new image is decoded whole, so a damaged one raises."""
    digest = digest_of(source)
    size = _size_slot(digest)
    if not size:
        size += decoded(source).size[::-1]
    return Facts(digest, *size)


@functools.lru_cache(maxsize=1024)  # by digest, so that the cache holds no data URL
def _size_slot(digest: str) -> list[int]:
    return []


def decoded(source: str, digest: str | None = None) -> "Image":
    """Decode an image as a viewer shows it: upright, in RGB, and on white where transparent.

    Args:
        digest: if given, an image whose bytes no longer have this digest is refused.
    """
    from PIL import Image

    if digest and digest_of(source) != digest:
        raise BadImage(f"{_named(source)} has changed during the run")
    data = io.BytesIO(bytes_of(source))
    name = _named(source)
    too_large = BadImage(f"{name} has over {MOST_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(data, formats=_FORMATS)  # reads only the header
            if image.width * image.height <= MOST_PIXELS:
                return _flattened(image)
    except Image.DecompressionBombError:
        pass
    except Image.UnidentifiedImageError:
        raise BadImage(f"{name} is in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # decoders raise many kinds
        raise BadImage(f"{name} is damaged: {error}") from None
    raise too_large


def thumbnail(source: str, side: int = 256) -> str:
    """Return an image as a JPEG of at most `side` pixels each way, in a data URL."""
    image = decoded(source)
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return _data_url(buffer.getvalue(), "jpeg")


def _flattened(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = image.convert("I").point(lambda level: level / 257 + 0.5)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _as_png(picture: Any) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    try:
        image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
        _flattened(image).save(buffer, "PNG", compress_level=1)
    except Exception as error:  # Pillow may read its file only now
        raise BadImage(f"an image is damaged: {error}") from None
    return buffer.getvalue()


def download(url: str) -> bytes:
    """Download an image file, and stop one byte past the largest size that is read."""
    try:
        with urllib.request.urlopen(url, timeout=_FETCH_TIMEOUT_S) as response:
            return bytes(response.read(MOST_BYTES + 1))
    except Exception as error:  # http.client's errors are no OSErrors
        raise BadImage(f"cannot fetch the image {url:.200}: {error}") from None


def _data_url(data: bytes, kind: str = "*") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _named(source: str) -> str:
    return "an image" if source.startswith("data:") else f"the image {source:.300}"
