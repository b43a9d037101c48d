"""Values that an option might have, from its declaration alone."""

import re
import typing
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from specloom.messages import models_in
from specloom.registry.language.tree import REMOVE
from specloom.registry.validate.outline import Setting, drawn_for

_SIZES = ("$hidden_size", "($layer + 1)")
_FORMULAS = (1, *(form.format(size) for size in _SIZES for form in ("sqrt({})", "1 / sqrt({})", "1 / {}")))
_MAX_VARIANTS = 8


def constants(setting: Setting) -> Iterator[Any]:
    """Constant values to try: flags, names and offsets. Sizes are left out, since they come from a config."""
    if setting.given and not setting.field.is_required():
        yield REMOVE
    values = [*_choices(setting.option, setting.field), *_shorthands(setting)]
    if setting.field.default in (None, False) and models_in(setting.field.annotation):
        values.append(True)  # a group, with its defaults
    yield from (value for value in dict.fromkeys(values) if value != setting.value)


def formulas(setting: Setting) -> Iterator[Any]:
    """Multipliers and epsilons that no key gives."""
    if setting.option.endswith("eps"):
        yield from (1e-5, 1e-6, 1e-12)
    if re.search("(scale|factor)$", setting.option) and float in map(type, samples(setting.field)):
        yield from (text for text in _FORMULAS if setting.path[0] == "layer" or "$layer" not in str(text))


def variants(setting: Setting) -> Iterator[dict[str, Any]]:
    """Each combination of the constants in a small group of options. Changing just one may not lessen the error."""
    short = {"over": setting.value} if setting.value in _shorthands(setting) else {}
    if short or setting.value is True or (not setting.given and setting.field.default is None):
        for model in models_in(setting.field.annotation):
            found = _combinations(model)
            if setting.given:
                found = [each for each in found if len(each) == 1 and "over" not in each]
            elif len(found) >= _MAX_VARIANTS:
                found = [each for each in found if len(each) == 1]
            yield from (short | each for each in found)


def single_changes(field: FieldInfo) -> list[dict[str, Any]]:
    """A group of options in each form that differs from its defaults in one flag or word."""
    return [each for model in models_in(field.annotation) for each in _combinations(model) if len(each) == 1]


def samples(field: FieldInfo) -> Sequence[Any]:
    """Values of the kinds that an option takes."""
    if draw := drawn_for(field):
        return draw.values
    return [sample for sample in (1, 1.0) if re.search(rf"\b{type(sample).__name__}\b", str(field.annotation))]


def _choices(name: str, field: FieldInfo) -> list[Any]:
    values = samples(field) if drawn_for(field) else _literals(field.annotation)
    return [value for value in values if isinstance(value, bool | str) or "offset" in name]


def _literals(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [value for inner in typing.get_args(annotation) for value in _literals(inner)]


@cache
def _combinations(model: type[BaseModel]) -> list[dict[str, Any]]:
    fields = model.model_fields
    if any(field.is_required() for field in fields.values()):
        return []
    alternatives = []
    for name, field in fields.items():
        changes = [{name: value} for value in _choices(name, field) if value != field.default]
        alternatives.append([{}, *changes])
    merged = [{name: value for part in parts for name, value in part.items()} for parts in product(*alternatives)]
    return merged[1:]  # the first changes nothing


def _shorthands(setting: Setting) -> list[str]:
    """The words that may stand for a whole group of options."""
    fields = (model.model_fields.get("over") for model in models_in(setting.field.annotation))
    return [word for field in fields if field for word in _choices("over", field)]
