"""The errors that input can cause."""

import difflib
from collections.abc import Iterable


class SpecloomError(Exception):
    """Base of every error that input can cause. The message names the cause and the remedy."""


class SpecError(SpecloomError):
    """A spec is malformed, or cannot be found."""


class ConfigError(SpecloomError):
    """A config is malformed, or asks for something that its spec does not implement."""

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = tuple(keys)  # the config keys at fault, where they are known


class CheckpointError(SpecloomError):
    """A checkpoint cannot be fetched or read, or its tensors do not fit the model."""


class ResourceError(SpecloomError):
    """This machine lacks the memory, device or backend that was asked for."""


class RequestError(SpecloomError):
    """A prompt or an option is not valid."""


def did_you_mean(word: object, known: Iterable[object], count: int = 1) -> str:
    """A sentence offering the nearest of `known`, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(str(word)[:200], [str(name) for name in known], count)
    return " Did you mean " + " or ".join(f'"{name}"' for name in near) + "?" if near else ""
