"""The vocabulary in which blocks declare their options, and the values that the fuzzer tries."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Options(BaseModel):
    """Base of every block's options. A field's docstring is its description in the schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class OptionError(Exception):
    """Options that are each valid but do not fit together. The factory adds where they came from."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options  # dotted, from the block's own options


class Draw:
    """Marks an option with the values that the fuzzer tries for it, simplest first.

    An option that picks some out of many names, as `out_of`, the block's option that says how many.
    Cases in 16 bits pick them all, since rounding would flip the choice.
    An option that is a `span` of positions has an effect only on sequences that are longer.
    A budget of keys gives, as `ample`, a value that holds any test sequence. Cases in 16 bits take that value.
    """

    def __init__(self, *values: Any, out_of: str | None = None, span: bool = False, ample: int | None = None) -> None:
        self.values = values
        self.out_of = out_of
        self.span = span
        self.ample = ample


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def part(**shorthand: Any) -> BeforeValidator:
    """For an optional group of options: false is none and true is its defaults.

    `field=Type` also lets a bare value of that type stand for `{field: value}`.
    """

    def expand(value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        if shorthand and isinstance(value, str | int | float):
            return dict.fromkeys(shorthand, value)
        return value

    return BeforeValidator(expand)


_NUMBER = BeforeValidator(_not_a_flag)

Count = Annotated[int, _NUMBER, Field(ge=1, le=2**31 - 1)]
Offset = Annotated[int, _NUMBER, Field(ge=0, le=2**31 - 1)]
Real = Annotated[float, _NUMBER, Field(allow_inf_nan=False)]
Positive = Annotated[float, _NUMBER, Field(gt=0, allow_inf_nan=False)]
Flag = Annotated[bool, BeforeValidator(lambda value: False if value is None else value), Draw(False, True)]

Scale = Annotated[Real, Draw(1.0, 0.6, 1.7)]
DRAWN_WIDTHS = Draw(20, 7, 33, 52, 80)
Width = Annotated[Count, DRAWN_WIDTHS]
Cap = Annotated[Positive | None, Draw(None, 0.8, 2.5)]
