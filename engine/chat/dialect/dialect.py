"""Choosing the chat format for a template, and what follows from that for its tokenizer."""

import re
from collections.abc import Iterable
from typing import Any

from specloom.engine.chat.answer import AnswerParser
from specloom.engine.chat.dialect.effort import effort_variables
from specloom.engine.chat.dialect.habits import PROBE_ARGUMENTS, PROBE_NAME, PROBE_PARAMETERS, Habits, Prober, habits_of
from specloom.engine.chat.parsing.controls import any_of, markers_of
from specloom.engine.chat.tools import Tools
from specloom.registry.formats.files import Formats, formats
from specloom.registry.formats.schema import ChatFormat, Level
from specloom.registry.language.schema import ChatRules

DEFAULT_FORMAT = "plain"

_FRAMING = ("interleaved", "text", "next", "ignore", "stop", "effort")  # which `tool_format` leaves to the template
_MARKER_LIKE = re.compile(r"(?=.*[^\w\s])\S{4,}")  # tokenizers also add runs of whitespace, words and digits


class Dialect:
    """All that one template decides. It is found once, and then serves every request."""

    def __init__(self, tokenizer: Any, source: str, rules: ChatRules, tool_format: str | None) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._efforts: dict[Level, dict[str, Any]] = {}
        self.habits = habits_of(Prober(tokenizer, source))
        known = formats()
        own = _own_format(known, source, self.habits, rules)
        self.is_trained = own is not None  # whether the model knows any format
        self.is_native = self.is_trained or tool_format is not None  # else the template's own calls are not read
        calls = known.named(tool_format) if tool_format else own or known.named(DEFAULT_FORMAT)
        framing = own or calls
        thinking = self._thinking(framing, rules)
        self.form = calls.model_copy(update={key: getattr(framing, key) for key in _FRAMING} | {"thinking": thinking})
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        # A family's spec also serves its models that never think.
        self.thinks = thinking != rules.thinking or any(text in source or text in added for text in thinking or ())
        self.ends = [added[marker] for marker in self.form.stop if marker in added]
        candidates = list(filter(_MARKER_LIKE.fullmatch, added))
        self._controls = {text: added[text] for text in _found_in(candidates, markers_of(self.form, calls=True))}
        # The added tokens that mark this chat, which a user or a tool must not be able to write.
        self.marking_tokens = {text for text in candidates if text in source}
        self.marking_tokens |= _found_in(candidates, [self.habits.written_call, *markers_of(self.form, calls=True)])
        if thinking and not any(text.strip() in source + self.habits.written_call for text in thinking):
            self.marking_tokens -= set(thinking)

    def tokens_in(self, form: ChatFormat, calls: bool) -> dict[str, int]:
        """The added tokens in the markers that an answer may hold, by their spelling."""
        return {text: self._controls[text] for text in _found_in(self._controls, markers_of(form, calls))}

    def effort_variables(self, level: Level | None) -> dict[str, Any]:
        if level is None:
            return {}
        if level not in self._efforts:
            prober = Prober(self._tokenizer, self._source)
            self._efforts[level] = effort_variables(level, self.form.effort, self._source, prober)
        return self._efforts[level]

    def _thinking(self, form: ChatFormat, rules: ChatRules) -> list[str] | None:
        """A format also serves models that never think, so its markers need some sign of being used."""
        shown = self._source + self.habits.written_call
        if rules.thinking and rules.thinking[1] in shown:
            same = form.thinking and [marker.strip() for marker in form.thinking] == rules.thinking
            return form.thinking if same else rules.thinking
        if form.thinking:
            closing = form.thinking[1].strip()
            if form.interleaved or closing in shown or closing in self._tokenizer.all_special_tokens:
                return form.thinking
        return rules.thinking


def _found_in(spellings: Iterable[str], texts: list[str]) -> set[str]:
    joined = " ".join(texts)
    return set(any_of(spelling for spelling in spellings if spelling in joined).findall(joined))


def _own_format(known: Formats, source: str, habits: Habits, rules: ChatRules) -> ChatFormat | None:
    """The format that reads what the template writes. Failing that, the template's mentions and the spec decide."""

    def mentioned(form: ChatFormat) -> int:
        return sum(map(len, form.mentions)) if all(text in source for text in form.mentions) else 0

    candidates = sorted(known.all.values(), key=lambda form: (form.name not in known.own, -mentioned(form)))
    if reader := next((form for form in candidates if _reads(form, habits.written_call)), None):
        return reader
    by_mention = next(filter(mentioned, candidates), None)
    by_spec = known.named(rules.tool_format) if rules.tool_format else None
    # Where a format has failed to read the template's own call, a mention of its markers proves little.
    return (by_spec or by_mention) if habits.written_call else (by_mention or by_spec)


def _reads(form: ChatFormat, answer: str) -> bool:
    calls = AnswerParser(form, False, Tools({PROBE_NAME: PROBE_PARAMETERS})).add(answer, final=True).calls
    return [call["function"] for call in calls] == [{"name": PROBE_NAME, "arguments": PROBE_ARGUMENTS}]
