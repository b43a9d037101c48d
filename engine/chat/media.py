"""Refusing video, sound and the images that a model cannot take, which it would otherwise go without in silence."""

from collections.abc import Mapping
from typing import Any

from specloom.errors import RequestError

# By a word of the name under which clients and transformers' processors send it. `pixel_values_videos` is video.
_MEDIA = {"video": "video", "image": "image", "pixel": "image", "audio": "audio", "input_features": "audio"}


def medium_in(name: object) -> str | None:
    return next((medium for word, medium in _MEDIA.items() if word in str(name)), None)


def refusal(where: str, medium: str) -> RequestError:
    if medium == "image":
        return RequestError(
            f"{where}: image input needs a model with a vision tower, and goes in a message's content. "
            "Send any other model only text."
        )
    return RequestError(
        f"{where}: {medium} input is not implemented. Send only text, or images to a model with a tower."
    )


def refuse_media(given: Mapping[Any, Any], prefix: str = "") -> None:
    """Raises if any key is named for a medium and holds something."""
    for name, value in given.items():
        is_empty = value is None or (isinstance(value, list | tuple) and not value)
        if not is_empty and (medium := medium_in(name)):
            raise refusal(f"{prefix}{name!s:.40}", medium)
