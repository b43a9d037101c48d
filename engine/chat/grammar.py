"""The grammar of an answer: any thinking, and then JSON, text that fits a regular expression, or tool calls."""

from dataclasses import dataclass

from specloom.engine.chat.call_grammar import CallGrammar
from specloom.engine.chat.lark import ANY, Rules, checked, either
from specloom.engine.chat.schemas import Schema
from specloom.engine.chat.tools import Tools
from specloom.registry.formats.schema import ChatFormat

_NO_OBJECT = r"/(\s*[^{\s](?s:.*))?/"  # where a bare object is a call, other text cannot begin with one


@dataclass(frozen=True)
class Shape:
    """What an answer must be. A prompt that is not a chat has no `form`."""

    schema: Schema | None = None
    regex: str | None = None
    form: ChatFormat | None = None
    tools: Tools | None = None
    opened: bool = False  # the prompt has begun the thinking

    @property
    def has_free_text(self) -> bool:
        return self.schema is None and self.regex is None and not (self.tools and self.tools.forced)

    @property
    def is_constrained(self) -> bool:
        return not self.has_free_text or bool(self.tools and self.tools.strict)

    @property
    def subject(self) -> str:
        """The options that an error should name."""
        given = {"tools": self.tools, "json_schema": self.schema, "regex": self.regex}
        return " or ".join(name for name, value in given.items() if value is not None)


def write_grammar(rules: Rules, shape: Shape) -> str:
    form = shape.form
    if form is None:
        return rules.grammar(_text(rules, shape))
    following = f"({rules.marker(form.next)})?" if form.next else ""
    thought = _thought(rules, form, shape, following) if form.thinking else ""
    start = "" if shape.opened else following
    return rules.grammar(f"{start} {thought} {either(_answers(rules, form, shape, following))}")


def _thought(rules: Rules, form: ChatFormat, shape: Shape, following: str) -> str:
    assert form.thinking
    opening, closing = form.thinking
    ends = [rules.up_to(ANY, closing)]
    if not shape.has_free_text:  # a model that spelled the marker would otherwise think for ever
        ends.append(rules.up_to(ANY, closing, spelled=True))
    rest = rf"{either(ends)} /\n{{1,3}}/? {following}"
    return rest if shape.opened else f"({rules.marker(opening)} {rest})?"


def _answers(rules: Rules, form: ChatFormat, shape: Shape, following: str) -> list[str]:
    opening, closing = form.text or ("", "")
    text_start = rules.marker(opening)
    if shape.tools is None:
        return [f"{text_start} {_text(rules, shape)}"]
    calls = CallGrammar(rules, form, shape.tools)
    answers = [calls.section()]
    if not shape.has_free_text:
        if form.text:  # the text's markers may stand even where it is empty
            answers.append(f"{text_start} {rules.marker(closing)} {following} {calls.section()}")
        return answers if shape.tools.forced else [*answers, f"{text_start} {_text(rules, shape)}"]
    if form.text:
        starts = either(rules.marker(marker) for marker in (opening, *form.ignore))
        return [*answers, f"{starts} ({ANY} | {rules.up_to(ANY, closing)} ({following} {calls.section()})?)"]
    prose = _NO_OBJECT if "" in form.calls.openers else ANY
    if any(form.calls.openers):
        answers.append(calls.section(prose))
    return [*answers, prose]


def _text(rules: Rules, shape: Shape) -> str:
    if shape.regex is not None:
        return rules.regex(shape.regex)
    assert shape.schema is not None
    return rules.json(checked(shape.schema, "json_schema"))
