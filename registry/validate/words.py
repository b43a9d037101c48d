"""Bare words that cannot be meant: a forgotten `$`, or a word that its key never has."""

import ast
import logging
import typing
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import chain, islice
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from specloom.blocks.attention.rope_scaling import RopeType
from specloom.blocks.core.activation import ActivationOptions, Name
from specloom.errors import SpecError, did_you_mean
from specloom.messages import dotted, models_in
from specloom.registry.config.scope import STANDARD_DEFAULTS, STANDARD_REQUIRED, case_names, declared_keys
from specloom.registry.language.editing import at
from specloom.registry.language.expressions import (
    ExpressionError,
    bare_word,
    is_expression,
    key_of,
    keys_in,
    parse,
    plain_word_advice,
    results,
    tests_in,
)
from specloom.registry.language.tree import KeyPath, Map, locate, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import Setting, settings

CONDITIONS = (("config", "constraints"), ("fuzz", "assume"))  # maps whose keys are expressions
_PROSE = (*CONDITIONS, ("fuzz", "unreachable"))  # maps whose values are sentences
_GGUF_CONDITIONS = (("weights", "gguf", "constraints"), ("weights", "gguf", "cautions"))
MAX_WARNINGS = 10

_log = logging.getLogger("specloom.specs")


def expressions_of(spec: Spec) -> list[tuple[KeyPath, str]]:
    """Every expression with its path. A condition is one even if it has no `$`."""
    found = [(path, node) for path, node in walk(spec.tree) if is_expression(node) and path[:2] not in _PROSE]
    for place in (*CONDITIONS, *_GGUF_CONDITIONS):
        found += [((*place, text), text) for text in at(spec.tree, place, ())]
    return found


def reads_gguf_metadata(path: KeyPath) -> bool:
    """Whether `$key` at this place in a spec needs no declaring: it reads a GGUF file's metadata, or writes it."""
    return path[:2] == ("weights", "gguf") and path[2:3] != ("names",)


def check_words(spec: Spec) -> None:
    """Refuse a forgotten `$`, and warn of a comparison that can never hold. The expressions must already parse."""
    checker = _WordChecker(spec)
    for path, text, word in checker.forgotten_dollars():
        raise SpecError(f"{locate(spec.tree, path)}: {dotted(path)}: `{text[:90]}`: {plain_word_advice(word)}.")
    for path, message in islice(checker.impossible_comparisons(), MAX_WARNINGS):
        _log.warning("%s: %s: %s", locate(spec.tree, path), dotted(path), message)


class _WordChecker:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.rules = spec.schema.config
        self.keys = {"layer", *declared_keys(self.rules), *self.rules.derived}
        self.expressions = expressions_of(spec)

    @cached_property
    def settings(self) -> dict[KeyPath, Setting]:
        return {setting.path: setting for setting in settings(self.spec) if is_expression(setting.value)}

    def forgotten_dollars(self) -> Iterator[tuple[KeyPath, str, str]]:
        """The path, expression and word, wherever a bare word stands where only a key makes sense.

        The parser has already refused the cases that can be told from an expression alone.
        """
        tested_values: set[str] = set()
        for path, text in self.expressions:
            tree = parse(text)
            tests = list(tests_in(tree))
            if path[:2] in CONDITIONS or path[-1] == "when" or self._chooses_by_flag(path):
                tests.append(tree)
            for node in chain.from_iterable(map(results, tests)):
                if word := bare_word(node):
                    yield path, text, word
                tested_values.add(key_of(node) or "")
            for word in _fallback_words(tree):
                if word in self.keys or not self._option_takes(path, word):
                    yield path, text, word
        for name in sorted(tested_values & self.rules.derived.keys()):
            rule = self.rules.derived[name]
            path = ("config", "derived", name)
            if is_expression(rule):
                yield from ((path, rule, word) for word in _fallback_words(parse(rule)))
            elif isinstance(rule, str) and rule in self.keys:
                yield path, rule, rule
        yield from self._without_any_dollar()

    def impossible_comparisons(self) -> Iterator[tuple[KeyPath, str]]:
        for path, text in self.expressions:
            if reads_gguf_metadata(path):
                continue
            for key, word in _comparisons(parse(text)):
                possible = self._possible(key)
                if possible is not None and word not in possible:
                    advice = f" To read a key, write ${word}." if word in self.keys else did_you_mean(word, possible)
                    yield path, f"${key} can never be {word}.{advice}"

    def _without_any_dollar(self) -> Iterator[tuple[KeyPath, str, str]]:
        """Text such as `a if flag else b` is no expression at all, and as a value it would count as true."""
        for path, node in walk(self.spec.tree):
            if not isinstance(node, str) or is_expression(node) or path[:2] in _PROSE or " " not in node:
                continue
            try:
                tree = parse(node, check_words=False)
            except ExpressionError:
                continue
            if isinstance(tree, ast.IfExp | ast.BoolOp | ast.UnaryOp | ast.Compare):
                words = (bare_word(inner) for inner in ast.walk(tree))
                yield from ((path, node, word) for word in words if word and word in self.keys)

    def _chooses_by_flag(self, path: KeyPath) -> bool:
        if path[-1] != "match":
            return False
        node: Any = self.spec.tree
        for key in path[:-1]:
            node = node[key]
        return isinstance(node.get("cases"), Map) and node["cases"].keys() <= {"true", "false"}

    def _option_takes(self, path: KeyPath, word: str) -> bool:
        try:
            if path in self.settings:
                _adapter(self.settings[path].field).validate_python(word)
        except ValidationError:
            return False
        return True

    def _possible(self, key: str) -> set[str] | None:
        """The words that a key can have; None where the spec does not show that."""
        if key == "rope_parameters.rope_type":
            return {*typing.get_args(RopeType), *(["axial"] if "patches" in self.spec.tree else [])}  # in a tower
        if key in self.rules.derived:
            rule = self.rules.derived[key]
            return _words_given(parse(rule)) if is_expression(rule) else None
        if key == "layer" or key in STANDARD_REQUIRED:
            return set()
        return self._allowed.get(key)

    @cached_property
    def _allowed(self) -> dict[str, set[str]]:
        """The words allowed for each key that the spec restricts: those that it accepts or supplies anywhere."""
        allowed: dict[str, set[str]] = defaultdict(set)
        for key, fixed in self.rules.fixed.items():
            if not is_expression(fixed):
                allowed[key] |= _texts_in(fixed)
        for key, default in {**STANDARD_DEFAULTS, **self.rules.defaults}.items():
            if isinstance(default, bool):
                allowed[key] |= set()
        choosers = set()
        for _, node in walk(self.spec.tree):
            if isinstance(node, Map) and "match" in node:
                subject = parse(node["match"])
                choosers.update(keys_in(subject))
                matched = _subject(subject)
                if matched and not node["cases"].keys() & {"else", "true", "false"}:
                    allowed[matched] |= {name for names in node["cases"] for name in case_names(names)}
        for setting in self.settings.values():
            given = _subject(parse(setting.value))
            # A key that helps to choose a case may have other words where the option is not in force.
            if not given or given in choosers:
                continue
            taken = _words_taken(setting.field.annotation)
            if taken is not None:
                allowed[given] |= taken
        for key, words in allowed.items():
            for own in (self.rules.defaults, self.rules.if_null, self.spec.schema.fuzz.values):
                words |= _texts_in(own.get(key))
        return dict(allowed)


@cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    annotation: Any = Annotated[(field.annotation, None, *field.metadata)]
    return TypeAdapter(annotation)


def _texts_in(node: Any) -> set[str]:
    return {inner for _, inner in walk(node) if isinstance(inner, str)}


def _fallback_words(tree: ast.expr) -> list[str]:
    """The bare words that end an `and` or an `or`, such as `silu` in `$hidden_act or silu`. They are not tested."""
    lasts = (node.values[-1] for node in ast.walk(tree) if isinstance(node, ast.BoolOp))
    return [word for node in lasts if (word := bare_word(node))]


def _subject(node: ast.expr) -> str | None:
    """The key in `$key`, or in `$key[i]`."""
    return key_of(node.value if isinstance(node, ast.Subscript) else node)


def _comparisons(tree: ast.expr) -> Iterator[tuple[str, str]]:
    """Each key with each word that it is compared with."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Compare):
            continue
        sides = [node.left, *node.comparators]
        items = [item for side in sides for item in (side.elts if isinstance(side, ast.List) else [side])]
        quoted = [item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)]
        words = [*filter(None, map(bare_word, items)), *quoted]
        yield from ((key, word) for key in map(_subject, sides) if key for word in words)


def _words_given(tree: ast.expr) -> set[str] | None:
    """The words that an expression can evaluate to. None if it may also pass on a key's own value."""
    ends = list(results(tree))
    if any(isinstance(node, ast.Subscript | ast.Call | ast.List) or key_of(node) for node in ends):
        return None
    quoted = {node.value for node in ends if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return quoted | {word for node in ends if (word := bare_word(node))}


def _words_taken(annotation: Any) -> set[str] | None:
    """The words that an option of this type accepts. None if there is no fixed set of them."""
    if models := models_in(annotation):
        return set(typing.get_args(Name)) if models == [ActivationOptions] else None
    if annotation is str or annotation is Any:
        return None
    if typing.get_origin(annotation) is typing.Literal:
        return {word for word in typing.get_args(annotation) if isinstance(word, str)}
    inner = [_words_taken(argument) for argument in typing.get_args(annotation)]
    if None in inner:
        return None
    return {word for words in inner for word in words or ()}
