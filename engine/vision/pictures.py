"""From an image as a caller gives it to one that a processor takes. Its limits are checked before it is decoded."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from specloom.engine.chat.attachments import IMAGE_KEYS, is_image
from specloom.errors import RequestError
from specloom.weights.text_files import user_path

MAX_IMAGES = 64  # in one prompt
MAX_BYTES = 2**25  # of one image's file
MAX_PIXELS = 2**26  # of one image
MAX_TOTAL_PIXELS = 2**29  # of one prompt's images
MAX_ASPECT = 200  # some processors stretch the shorter side to a fixed length
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_SCHEMES = ("data:", "http://", "https://")


class Picture:
    """It holds a file's bytes, or its own copy of an image that the caller has decoded."""

    def __init__(self, given: Any, name: str) -> None:
        if find_spec("PIL") is None:
            raise RequestError("images need Pillow. Run: pip install 'specloom[vision]'")
        from PIL import Image

        self.name = name
        if isinstance(given, str):
            given = _from_data_url(given, name)
        if isinstance(given, np.ndarray):
            with _reading(name):
                given = Image.fromarray(given)
        if isinstance(given, bytes | bytearray):
            _check_bytes(len(given), name)
            self._source: Any = bytes(given)
            self.pixels = self._checked(self._opened())
        elif isinstance(given, Image.Image):
            self.pixels = self._checked(given)
            with _reading(name):
                self._source = given.copy()
        else:
            raise RequestError(f"{name}: an image is a Pillow image, an array or a file's bytes, not {given!r:.40}.")

    def digest(self) -> bytes:
        source: Any = self._source
        if isinstance(source, bytes):
            return hashlib.sha256(b"file" + source).digest()
        form = source.mode, source.size, source.getpalette("RGBA"), source.info.get("transparency")
        return hashlib.sha256(repr(form).encode() + source.tobytes()).digest()

    def decoded(self) -> Any:
        """As transformers has it: a file is turned upright and made RGB, and the processor gets any other as it is."""
        from PIL import ImageOps

        if not isinstance(self._source, bytes):
            return self._source
        with _reading(self.name):
            return ImageOps.exif_transpose(self._opened()).convert("RGB")

    def _opened(self) -> Any:
        """Only the header is read."""
        from PIL import Image

        with _reading(self.name):
            return Image.open(io.BytesIO(self._source), formats=FORMATS)

    def _checked(self, image: Any) -> int:
        width, height = image.size
        size = f"{self.name}: the image is {width:,} by {height:,} pixels"
        if width * height > MAX_PIXELS:
            raise RequestError(f"{size}, past the limit of {MAX_PIXELS:,}. Scale it down.")
        if min(width, height) < 1 or max(width, height) > MAX_ASPECT * min(width, height):
            raise RequestError(f"{size}, but one side may be at most {MAX_ASPECT} times the other.")
        return width * height


def pictures_of(given: Sequence[tuple[Any, str]]) -> list[Picture]:
    """From the images of one prompt, each with its name."""
    if len(given) > MAX_IMAGES:
        raise RequestError(f"there are {len(given):,} images, past the limit of {MAX_IMAGES}. Send fewer.")
    pictures = []
    total = 0
    for image, name in given:
        pictures.append(Picture(image, name))
        total += pictures[-1].pixels
        if total > MAX_TOTAL_PIXELS:
            raise RequestError(f"the images pass the limit of {MAX_TOTAL_PIXELS:,} pixels in all. Scale them down.")
    return pictures


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        if not user_path(path).is_file():
            raise RequestError(f"there is no image file {os.fspath(path):.200}.")
        _check_bytes(user_path(path).stat().st_size, os.fspath(path))
        return user_path(path).read_bytes()
    except OSError as cause:
        raise RequestError(f"the image {os.fspath(path):.200} cannot be read: {cause.strerror}.") from None


def with_files_read(prompt: Any) -> Any:
    """The prompt, with bytes in place of each image's path. A server must never call this on a request."""

    def part(given: Any) -> Any:
        key = next((key for key in IMAGE_KEYS if key in given), None) if is_image(given) else None
        value = given[key] if key else None
        is_path = isinstance(value, str) and key != "base64" and not value.lower().startswith(_SCHEMES)
        return (
            {"type": "image", "image": read_file(value)}
            if value and (is_path or isinstance(value, os.PathLike))
            else given
        )

    def message(given: Any) -> Any:
        if isinstance(given, Mapping) and isinstance(given.get("content"), list | tuple):
            return {**given, "content": list(map(part, given["content"]))}
        return given

    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return list(map(message, prompt)) if is_chat else prompt


def _from_data_url(url: str, name: str) -> bytes:
    header, comma, data = url.partition(",")
    if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise RequestError(
            f"{name}: an image must be sent as data, as in data:image/png;base64,iVBOR..., and not as {url!r:.60}. "
            "No URL is fetched for a request, and no file is opened."
        )
    data = "".join(data.split())  # some encoders break it into lines
    _check_bytes(len(data.rstrip("=")) * 3 // 4, name)
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise RequestError(f"{name}: the image's data is not valid base64.") from None


def _check_bytes(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise RequestError(f"{name}: the image has {size:,} bytes, past the limit of {MAX_BYTES:,}. Scale it down.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError:
        raise RequestError(f"{name}: the image is past the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise RequestError(f"{name}: the image is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as cause:  # each of Pillow's decoders raises errors of its own kinds
        raise RequestError(f"{name}: the image is damaged: {cause!s:.200}.") from None
