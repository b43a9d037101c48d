"""Telling the control tokens in a format's markers from the same text in ordinary tokens."""

import re
from collections.abc import Collection, Iterable

from specloom.engine.text.detokenizer import FLAG
from specloom.registry.formats.schema import ChatFormat

_NOT_MARKERS = {"format_version", "name", "mentions", "effort"}


def markers_of(form: ChatFormat, calls: bool) -> list[str]:
    """Every text of the format that an answer may hold."""
    texts = [*(form.thinking or ()), *form.framing]
    if calls:
        texts += [form.calls.open, *form.calls.call, form.calls.separator, form.calls.close]
        texts += [*form.arguments.patterns.values(), *(form.arguments.element or ()), form.arguments.quote or ""]
    return texts


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that prefers the longest, as a tokenizer does."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def flagged(form: ChatFormat, controls: Collection[str]) -> ChatFormat:
    """The format as it reads in text where a flag stands before each of these tokens."""
    pattern = any_of(controls)

    def flag(value: object) -> object:
        if isinstance(value, list):
            return [flag(item) for item in value]
        return pattern.sub(rf"{FLAG}\1", value) if isinstance(value, str) else value

    changes = {key: flag(value) for key, value in form if key not in _NOT_MARKERS}
    for key in ("calls", "arguments"):
        part = getattr(form, key)
        changes[key] = part.model_copy(update={name: flag(value) for name, value in part})
    return form.model_copy(update=changes)
