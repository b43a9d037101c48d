"""The schema of a chat format. Its patterns are literal text with slots, such as `<function={name}>`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from specloom.errors import did_you_mean
from specloom.registry.language.schema import Identifier, Identifiers, Section, listed

Level = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SLOT = re.compile(r"\{(\w+)\}")


def split(pattern: str) -> list[str]:
    """Literal text and the names of slots, in turn. The first and the last are text, which may be empty."""
    return _SLOT.split(pattern)


def around(pattern: str, slot: str) -> tuple[str, str]:
    before, _, after = pattern.partition(f"{{{slot}}}")
    return before, after


def filled(pattern: str, **values: object) -> str:
    return _SLOT.sub(lambda found: str(values[found[1]]), pattern)


def first_word(pattern: str) -> str:
    """What a reader looks for: the text up to the first space or slot. Empty if the pattern starts with a slot."""
    return next(iter(split(pattern)[0].split()), "")


def _slots(pattern: str, *known: str) -> list[str]:
    slots = split(pattern)[1::2]
    for slot in slots:
        if slot not in known:
            advice = did_you_mean(slot, known) or f" It takes {', '.join(known) or 'none'}"
            raise ValueError(f"there is no slot {{{slot}}} here.{advice.rstrip('.')}")
    return slots


def _plain(text: str) -> str:
    _slots(text)
    return text


def _visible(text: str) -> str:
    if not text.strip():
        raise ValueError("a marker cannot be blank")
    return text


def _call(pattern: str) -> str:
    slots = _slots(pattern, "name", "arguments", "object", "id", "index")
    main = [slot for slot in slots if slot not in ("id", "index")]
    if not re.fullmatch("(name)+arguments|object", "".join(main)):
        raise ValueError("a call needs {name} and then {arguments}, or else one {object}")
    return pattern


def _argument(pattern: str) -> str:
    slots = _slots(pattern, "key", "value", "type")
    if [slot for slot in slots if slot != "type"] != ["key", "value"] or slots[-1] != "value":
        raise ValueError("an argument needs one {key}, and then one {value} as its last slot")
    if not all(map(first_word, (pattern, around(pattern, "key")[1], around(pattern, "value")[1]))):
        raise ValueError("an argument needs a marker before {key}, one after it, and one after {value}")
    return pattern


def _element(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if _slots(pattern, "key") != ["key"] or not all(around(pattern, "key")) or len(pattern.split()) > 1:
            raise ValueError("each tag of an element needs one {key} between two markers, and no space")
    opening, closing = (around(pattern, "key")[0] for pattern in patterns)
    if opening.startswith(closing):
        raise ValueError("the two tags of an element must differ before {key}")
    return patterns


def _id(pattern: str) -> str:
    if not {"id", "index"}.intersection(_slots(pattern, "name", "id", "index")):
        raise ValueError("it needs {id} or {index}, or two calls would have the same id")
    return pattern


_Short = Annotated[str, Field(max_length=200)]
Text = Annotated[_Short, AfterValidator(_plain)]
Marker = Annotated[Text, AfterValidator(_visible)]
Markers = Annotated[list[Marker], Field(max_length=32), BeforeValidator(listed)]
Pair = Annotated[list[Marker], Field(min_length=2, max_length=2)]
CallPatterns = Annotated[
    list[Annotated[_Short, AfterValidator(_call)]], Field(min_length=1, max_length=16), BeforeValidator(listed)
]
ArgumentPattern = Annotated[_Short, AfterValidator(_argument)]
ElementTags = Annotated[list[_Short], Field(min_length=2, max_length=2), AfterValidator(_element)]


class _Part(BaseModel):
    model_config = Section.model_config


class Calls(_Part):
    call: CallPatterns
    """One call, in each way that it may be written. The first is the usual one."""
    open: Text = ""
    """What stands before all of an answer's calls."""
    separator: Text = ""
    close: Text = ""
    parallel: bool = True
    """Whether an answer can hold more than one call."""
    arguments_key: Identifier = "arguments"
    """The key under which an {object} has its arguments."""
    id: Annotated[_Short, AfterValidator(_id)] | None = None
    """The form that the template needs the ids of earlier calls to have."""

    @model_validator(mode="after")
    def _opens_what_it_closes(self) -> Self:
        if self.close.strip() and not self.open.strip():
            raise ValueError('"close" needs an "open"')
        return self

    @property
    def openers(self) -> list[str]:
        """The markers with which calls begin. An empty one stands for calls that begin with none."""
        return [first_word(self.open)] if self.open.strip() else list(dict.fromkeys(map(first_word, self.call)))


class Arguments(_Part):
    kind: Literal["json", "bare_keys", "keywords", "tagged", "nested"] = "json"
    quote: Marker | None = None
    """A string between two of these has no escapes."""
    argument: ArgumentPattern | None = None
    """A tagged argument whose type only the tool's schema tells."""
    string: ArgumentPattern | None = None
    """A tagged argument that is a string."""
    other: ArgumentPattern | None = None
    """A tagged argument that is written as JSON."""
    element: ElementTags | None = None
    """The opening and closing tags of a nested value."""
    item: Identifier = "item"
    """The key of each element of a nested list."""
    sorted: bool = False
    """Whether the model writes keys in the order of the alphabet."""

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind == "tagged" and not (self.argument or (self.string and self.other)):
            raise ValueError('the kind "tagged" needs "argument", or both "string" and "other"')
        if self.kind != "tagged" and self.patterns:
            raise ValueError(f'"{next(iter(self.patterns))}" needs the kind "tagged"')
        if (self.kind == "nested") != bool(self.element):
            raise ValueError('the kind "nested" and "element" need each other')
        if self.quote and self.kind not in ("bare_keys", "keywords"):
            raise ValueError('"quote" needs the kind "bare_keys" or "keywords"')
        return self

    @property
    def patterns(self) -> dict[str, str]:
        """Those that are given, in the order in which a reader tries them."""
        given = {"string": self.string, "other": self.other, "argument": self.argument}
        return {key: pattern for key, pattern in given.items() if pattern}


class Effort(_Part):
    """The template's variables for `reasoning_effort`."""

    variables: Identifiers = ["reasoning_effort"]
    """Each is set to the level."""
    levels: list[Level] | None = None
    """Those that the model knows. By default they are the ones that the template names."""
    on: dict[Identifier, Any] = {"enable_thinking": True}
    off: dict[Identifier, Any] = {"enable_thinking": False}


class ChatFormat(_Part):
    format_version: Literal[1]
    name: Identifier
    mentions: Markers = []
    """Text by which to know a template whose calls cannot be read back."""
    thinking: Pair | None = None
    interleaved: bool = False
    """Whether thinking may begin anywhere in an answer."""
    text: Pair | None = None
    """What stands around the answer's text."""
    next: Text = ""
    """What begins each further message of one answer."""
    ignore: Markers = []
    """Further markers that are left out of the text."""
    stop: Markers = []
    """Tokens that end an answer."""
    calls: Calls
    arguments: Arguments = Arguments()
    effort: Effort = Effort()

    @model_validator(mode="after")
    def _calls_fit_the_arguments(self) -> Self:
        kind = self.arguments.kind
        for pattern in self.calls.call:
            if "{object}" in pattern and kind != "json":
                raise ValueError(f'an {{object}} holds JSON, so its arguments cannot be of the kind "{kind}"')
            if kind in ("keywords", "tagged", "nested") and not first_word(around(pattern, "arguments")[1]):
                raise ValueError(f'with arguments of the kind "{kind}", a call needs a marker after {{arguments}}')
        return self

    @property
    def framing(self) -> list[str]:
        """The markers that only divide an answer, and are no part of its text."""
        return [text.strip() for text in (*(self.text or ()), self.next, *self.ignore, *self.stop) if text.strip()]
