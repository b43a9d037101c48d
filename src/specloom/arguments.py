"""Naming the argument at fault when a public function fails.

Arguments are looked at only after a failure. So a call that works pays nothing, and no value that works is refused.
"""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import islice
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin

from specloom.errors import CheckpointError, ConfigError, RequestError, ResourceError, SpecError, SpecloomError

ParametersT = ParamSpec("ParametersT")
ResultT = TypeVar("ResultT")

_MAX_DEPTH = 64
_MAX_PARTS = 2**18  # that are looked at in one argument
_BLAMELESS = "_specloom_blameless"
_CULPRIT = "_specloom_culprit"
_PLAIN = (NoneType, bool, int, float, str, list, tuple, dict)

# Most errors speak of a file, a key or a class, which any of these arguments may have brought. The first match holds.
_BROUGHT_BY: dict[type[SpecloomError], tuple[str, ...]] = {
    RequestError: (),
    ResourceError: (),
    SpecError: ("spec", "path", "config_overrides"),
    ConfigError: ("source", "config", "config_overrides", "reference"),
    CheckpointError: ("source", "config", "revision", "reference"),
    SpecloomError: ("reference",),
}
_WORDS: dict[type, str] = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Mapping: "a dict",
    Sequence: "a list",
    Iterable: "a list",
}


def public(function: Callable[ParametersT, ResultT]) -> Callable[ParametersT, ResultT]:
    """An error that the arguments cause leaves `function` as a SpecloomError that names them.

    Any other exception is a fault of ours, and leaves unchanged. So does every error of a call from within specloom,
    whose user knows the arguments by other names.
    """

    @wraps(function)
    def call(*positional: ParametersT.args, **named: ParametersT.kwargs) -> ResultT:
        try:
            return function(*positional, **named)
        except Exception as error:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("specloom.") or _BLAMELESS in vars(error):
                raise
            given = _given(function, positional, named)
            if isinstance(error, SpecloomError):
                if names := _unnamed(error, given):
                    error.args = (f"{error} (argument: {' or '.join(names)})",)
            elif faults := _faults(error, given):
                raise RequestError(f"{'; '.join(faults)}. It led to {_brief(error)}") from error
            raise

    return call


@contextmanager
def blameless() -> Iterator[None]:
    """What fails within is no fault of the arguments."""
    try:
        yield
    except Exception as error:
        vars(error)[_BLAMELESS] = True
        raise


@contextmanager
def owing_to(argument: str) -> Iterator[None]:
    """An error within is the fault of this argument, whatever its class suggests."""
    try:
        yield
    except SpecloomError as error:
        vars(error).setdefault(_CULPRIT, argument)
        raise


class _Argument(NamedTuple):
    name: str
    value: Any
    classes: tuple[type, ...]  # those of its annotation; none where that is Any

    def misfit(self) -> str | None:
        """What is plainly wrong with it."""
        if self.classes and not isinstance(self.value, self.classes + (int,) * (float in self.classes)):
            wanted = dict.fromkeys(_WORDS.get(kind, f"a {kind.__name__}") for kind in self.classes)
            return f"{self.name} must be {' or '.join(wanted)}, not of type {type(self.value).__name__}"
        oddity = next(filter(None, (_oddity(part, depth) for part, depth in self._parts())), None)
        return oddity and f"{self.name} holds {oddity}"

    def doubt(self, error: Exception) -> str | None:
        """What may be wrong with it: an object that is not plain data, or a path that the system refused."""
        for part, depth in self._parts():
            if type(part) is str or isinstance(part, PurePath):
                if isinstance(error, OSError) and error.filename and str(part) in str(error.filename):
                    return f"{self.name} cannot be used as a path"
            elif type(part) not in _PLAIN and type(part) not in self.classes:
                return f"{self.name} cannot {'hold' if depth else 'be'} this {type(part).__name__}"
        return None

    def _parts(self) -> Iterator[tuple[Any, int]]:
        return islice(_parts_of(self.value, 0), _MAX_PARTS)


def _given(function: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any]) -> list[_Argument]:
    """Those that are not at their default. A call that does not fit the signature has none."""
    from inspect import signature  # it is slow to import

    declared = signature(function)
    try:
        bound = declared.bind(*positional, **named)
    except TypeError:
        return []
    given = []
    for name, value in bound.arguments.items():
        parameter = declared.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            given += [_Argument(option, setting, ()) for option, setting in value.items() if setting is not None]
        elif name != "self" and value is not parameter.default:
            given.append(_Argument(name, value, _classes(parameter.annotation)))
    return given


def _classes(annotation: Any) -> tuple[type, ...]:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return () if Any in members else tuple(get_origin(member) or member for member in members)


def _unnamed(error: SpecloomError, given: list[_Argument]) -> list[str]:
    """The names to add to its message. Where nothing points to an argument, the first is at fault."""
    names = [argument.name for argument in given]
    words = {word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", str(error))}  # a flag counts too
    possible = next(some for kind, some in _BROUGHT_BY.items() if isinstance(error, kind))
    if (culprit := vars(error).get(_CULPRIT)) in names:
        possible = (culprit,)
    if bringers := [name for name in names if name in possible]:
        return [] if words.issuperset(bringers) else bringers
    if words.intersection(names) or isinstance(error, ResourceError):
        return []
    return [argument.name for argument in given if argument.misfit()] or names[:1]


def _faults(error: Exception, given: list[_Argument]) -> list[str]:
    misfits = [misfit for argument in given if (misfit := argument.misfit())]
    return misfits or [doubt for argument in given if (doubt := argument.doubt(error))]


def _parts_of(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    """It opens only the built-in containers, so none of the caller's code runs."""
    yield value, depth
    if depth <= _MAX_DEPTH and type(value) in (list, tuple, dict):
        for part in [*value, *value.values()] if type(value) is dict else value:
            yield from _parts_of(part, depth + 1)


def _oddity(part: Any, depth: int) -> str | None:
    if depth > _MAX_DEPTH:
        return f"itself, or values that are nested over {_MAX_DEPTH} deep"
    if (type(part) is str or isinstance(part, PurePath)) and re.search("[\0\ud800-\udfff]", str(part)):
        return "a NUL character, or text that is not valid Unicode"
    if type(part) is int and part.bit_length() > 63:
        return "a number that is too large"
    if type(part) is float and not math.isfinite(part):
        return "a number that is not finite"
    if type(part) is dict and not all(isinstance(key, str) for key in part):
        return "a key that is not text"
    return None


def _brief(error: Exception) -> str:
    with suppress(Exception):  # its text may come from the caller's object
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    return type(error).__name__
