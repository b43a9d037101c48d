"""Images within messages. Until the template is rendered, each stands in its message's text as a secret number."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from specloom.engine.chat.messages import Message, text_of
from specloom.engine.chat.spellings import new_mark
from specloom.errors import RequestError

IMAGE_KEYS = ("image", "image_url", "url", "path", "base64")  # under which clients and transformers put the image
_KINDS = ("image", "image_url", "input_image")
_DIGITS = 7  # of an image's number
_BETWEEN = "9" * _DIGITS  # in place of a number, between two parts of text


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type", "image" if "image" in part else None) in _KINDS


def has_images(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(is_image, content))


class Attachments:
    def __init__(self, messages: Sequence[Any]) -> None:
        self._mark = new_mark()
        self.images: list[tuple[Any, str]] = []  # each as it was given, with its place in the request
        self.messages = [self._without_images(own, f"messages.{index}") for index, own in enumerate(messages)]
        self.order: list[int] | None = None  # of the images in the prompt, once that has been expanded
        self._marker = ""
        self._texts: Sequence[str] = ()
        self._rendered: list[int] = []

    def write_as(self, marker: str, texts: Sequence[str]) -> None:
        """The template writes `marker` for an image, and each image's own text then takes its place."""
        self._marker = marker
        self._texts = texts

    def in_parts(self, messages: Sequence[Message]) -> list[Message]:
        """As a processor's template takes them."""
        self._rendered = []
        return [self._with_parts(message) for message in messages]

    def expanded(self, text: str, marks: Sequence[int]) -> tuple[str, list[int]]:
        """The latest rendering with its images' tokens, and its `marks` moved to match."""
        found = re.finditer(re.escape(self._marker), text)
        own = [each for each in found if bisect_right(marks, each.start()) == bisect_right(marks, each.end())]
        is_first = self.order is None
        if len(own) != len(self._rendered) or (is_first and len(own) != len(self.images)):
            raise RequestError(
                f"the chat template shows {len(own)} of the {len(self.images)} images. "
                "It may take them only in a user's message, or not at all."
            )
        if is_first:
            self.order = self._rendered
        pieces = []
        growth = [0]
        end = 0
        for each, index in zip(own, self._rendered, strict=True):
            pieces += [text[end : each.start()], self._texts[index]]
            growth.append(growth[-1] + len(self._texts[index]) - len(self._marker))
            end = each.end()
        ends = [each.end() for each in own]
        return "".join([*pieces, text[end:]]), [mark + growth[bisect_right(ends, mark)] for mark in marks]

    def _without_images(self, message: Any, name: str) -> Any:
        if not has_images(message):
            return message
        texts = []
        for index, part in enumerate(message["content"]):
            place = f"{name}.content.{index}"
            if is_image(part):
                texts.append(f"{self._mark}{len(self.images):0{_DIGITS}}")
                self.images.append((_image_in(part, place), place))
            else:
                texts += [text_of(part, place), self._mark + _BETWEEN]
        return {**message, "content": "".join(texts)}

    def _with_parts(self, message: Message) -> Message:
        content = message.get("content")
        if not (isinstance(content, str) and self._mark in content):
            return message
        parts: list[dict[str, str]] = []
        for index, piece in enumerate(re.split(rf"{self._mark}(\d{{{_DIGITS}}})", content)):
            if index % 2 == 0:
                parts += [{"type": "text", "text": piece}] if piece else []
            elif piece != _BETWEEN:
                parts.append({"type": "image"})
                self._rendered.append(int(piece))
        return message | {"content": parts}


def _image_in(part: Mapping[str, Any], name: str) -> Any:
    key = next((key for key in IMAGE_KEYS if part.get(key) is not None), None)
    if key is None:
        raise RequestError(f'{name} holds no image. Give one as {{"type": "image", "image": ...}}.')
    value = part[key]
    if key == "base64" and isinstance(value, str) and not value.startswith("data:"):
        return f"data:;base64,{value}"
    return value.get("url") if isinstance(value, Mapping) else value
