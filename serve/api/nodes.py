"""Reading the nested parts of a request, with errors that name the place."""

from collections.abc import Iterator
from typing import Any, TypeVar

from specloom.engine.chat.media import medium_in, refusal
from specloom.messages import shown
from specloom.serve.api.errors import ApiError, Json, unsupported

T = TypeVar("T")

_KINDS = {str: "text", bool: "true or false", int: "a whole number", list: "a list", dict: "a map"}


class Node:
    """A JSON object and its path. A key that nobody asks for is passed over, and null counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise _mistyped(path, value, dict)
        self.value: Json = value
        self.path = path

    @property
    def kind(self) -> str | None:
        return self.get("type", str)

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.value.get(key)
        if value is not None and type(value) is not kind:
            raise _mistyped(self._path_of(key), value, kind)
        return value

    def need(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise ApiError(400, f'{self.path} needs "{key}".', self._path_of(key))
        return value

    def choice(self, key: str, *allowed: str) -> str:
        value = self.need(key, str)
        if value not in allowed:
            raise self.unsupported(key, f"It must be one of {', '.join(allowed)}.")
        return value

    def child(self, key: str) -> "Node":
        """An absent one is empty."""
        return Node(self.get(key, dict) or {}, self._path_of(key))

    def children(self, key: str) -> Iterator["Node"]:
        for index, value in enumerate(self.get(key, list) or ()):
            yield Node(value, f"{self._path_of(key)}.{index}")

    def parts(self, key: str) -> Iterator["Node"]:
        """The parts of some content. Plain text stands for one part of type text."""
        if isinstance(text := self.value.get(key), str):
            return iter([Node({"type": "text", "text": text}, self._path_of(key))])
        return self.children(key)

    def unsupported(self, key: str, remedy: str = "Leave it out.") -> ApiError:
        return unsupported(self._path_of(key), shown(self.value.get(key)), remedy)

    def unreadable(self) -> ApiError:
        """For a part of some content that is not text."""
        kind = self.need("type", str)
        if medium := "file" if "file" in kind else medium_in(kind):
            return ApiError(400, str(refusal(self.path, medium)), self.path)
        return self.unsupported("type", "Send only text.")

    def _path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key


def _mistyped(path: str, value: Any, kind: type) -> ApiError:
    return ApiError(400, f"{path}: {shown(value)} will not do: it must be {_KINDS[kind]}.", path)
