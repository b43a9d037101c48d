"""Lists of modules, as configs write them: names, globs and regular expressions."""

import fnmatch
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import regex

from specloom.errors import ConfigError

MAX_PATTERN = 20_000  # characters
MAX_REPEATS = 100_000  # the product of an expression's counts, which are unrolled when it is compiled
MAX_SECONDS = 1.0  # for one expression on one name

# A multimodal model's text has one of these in its files, and often another in the config's lists.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_WRAPPER = re.compile(r"^(?:model\.|language_model\.|text_model\.|llm\.)+")


class Patterns:
    """`re:` starts a regular expression in any dialect.

    In the dialect `exact`, a name stands for one module. In the others it may be any run of a module's dotted parts,
    and covers all that lies within. In `free`, an expression needs no `re:`.
    """

    def __init__(self, patterns: Sequence[str], dialect: Literal["exact", "glob", "free"], where: str) -> None:
        self._dialect = dialect
        self._where = where
        self._names: set[str] = set()
        self._expressions: list[Any] = []
        self._ambiguous: list[str] = []
        globs = []
        for pattern in patterns:
            if len(pattern) > MAX_PATTERN:
                raise self._refusal(pattern, f"is longer than {MAX_PATTERN:,} characters")
            if pattern.startswith("re:"):
                self._expressions.append(self._compiled(pattern[3:]))
            elif dialect == "free" and re.search(r"[\\^$+(|{\[]|^\.\*|\.\*\w", pattern):
                self._expressions.append(self._compiled(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))"))
            elif re.search(r"[*?\[]", pattern):
                glob = _WRAPPER.sub("model.", pattern)
                globs += [glob, f"{glob}.*"]
                self._ambiguous += [pattern] * (dialect == "free")
            elif name := pattern.strip("."):
                self._names.add(_canonical(name) if dialect == "exact" else _WRAPPER.sub("model.", name))
                self._ambiguous += [pattern] * (dialect != "exact")
        self._globs = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
        self._parents: dict[str, bool] = {}

    def match(self, module: str) -> bool:
        name = _canonical(module)
        if name in self._names or (self._dialect != "exact" and self._covers(name)):
            return True
        if self._globs and (self._globs.match(name) or self._globs.match(module)):
            return True
        if not self._expressions:
            return False
        stem = _WRAPPER.sub("", module)
        spellings = {module, *(prefix + stem for prefix in _PREFIXES if stem != module)}
        return any(self._finds(expression, text) for expression in self._expressions for text in spellings)

    def may_match(self, module: str) -> bool:
        """Some readers also take a name for any substring, and a glob for an expression."""
        pieces = (pattern.replace(".*", "*").split("*") for pattern in self._ambiguous)
        return self.match(module) or any(all(piece in module for piece in own) for own in pieces)

    def _covers(self, name: str) -> bool:
        parts = name.split(".")
        if any(".".join(parts[start:]) in self._names for start in range(len(parts))):
            return True
        parent = name.rpartition(".")[0]
        if parent and parent not in self._parents:
            self._parents[parent] = self._covers(parent)
        return bool(parent) and self._parents[parent]

    def _compiled(self, expression: str) -> Any:
        counts = re.findall(r"\{\s*(\d+)", expression)
        if any(len(count) > 6 for count in counts) or math.prod(max(1, int(count)) for count in counts) > MAX_REPEATS:
            raise self._refusal(expression, f"repeats more than {MAX_REPEATS:,} times")
        try:
            return regex.compile(expression)
        except (regex.error, RecursionError, OverflowError, ValueError) as cause:
            raise self._refusal(expression, f"is not a regular expression ({cause})") from None

    def _finds(self, expression: Any, text: str) -> bool:
        try:
            return expression.match(text, timeout=MAX_SECONDS) is not None
        except TimeoutError:
            raise self._refusal(expression.pattern, f"takes more than {MAX_SECONDS:g} s to match") from None

    def _refusal(self, pattern: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._where}: {pattern!r:.90} {problem}. Correct it.")


def _canonical(module: str) -> str:
    return f"model.{_WRAPPER.sub('', module)}"
