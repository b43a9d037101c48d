"""The wording of errors: values as a message shows them, and pydantic's findings as sentences."""

import json
import typing
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from specloom.errors import did_you_mean

KeyPath = tuple[str | int, ...]


def shown(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 90 else text[:87] + "..."


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in typing.get_args(annotation) for model in models_in(argument)]


def first_of(errors: list[ErrorDetails]) -> ErrorDetails:
    """A misspelt key also shows as a missing one; the misspelling is the cause."""
    return min(errors, key=lambda error: error["type"] != "extra_forbidden")


def sentence(
    error: ErrorDetails, model: type[BaseModel], owner: str, noun: str, also: tuple[str, ...] = ()
) -> tuple[KeyPath, str]:
    """The path within `model` that a message is about, and the message. `owner` names the model."""
    path = error["loc"]
    kind = error["type"]
    if kind in ("extra_forbidden", "missing"):
        for key in path[:-1]:
            inner = models_in(model.model_fields[key].annotation) if key in model.model_fields else []
            model = inner[0] if inner else model
            owner = str(key)
            also = ()
        if kind == "missing":
            return path[:-1], f'{owner} needs the {noun} "{path[-1]}".'
        known = [*model.model_fields, *also]
        advice = did_you_mean(path[-1], known) or f" It takes {', '.join(known)}."
        return path[:-1], f'{owner} has no {noun} "{path[-1]}".{advice}'
    if kind == "literal_error":
        return path, f"{shown(error['input'])} is not implemented. It must be {error['ctx']['expected']}."
    if kind == "value_error":
        return path, f"{error['ctx']['error']}."
    wanted = "Input should be a map" if kind in ("model_type", "dict_type") else error["msg"]
    wanted = wanted.replace("Input should", "it must").partition(", ")[0]
    return path, f"{shown(error['input'])} will not do: {wanted[0].lower()}{wanted[1:]}."
