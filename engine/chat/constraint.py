"""Constrained decoding: making an answer follow a grammar, with llguidance."""

import signal
import threading
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from specloom.engine.chat.compile_check import compile_in_subprocess
from specloom.engine.chat.grammar import Shape, write_grammar
from specloom.engine.chat.lark import Rules
from specloom.engine.sampling.masks import mask_from, set_allowed
from specloom.errors import RequestError

if TYPE_CHECKING:  # it is imported only once a request needs it
    from llguidance import LLMatcher, LLTokenizer

COMPILE_SECONDS = 1.5  # of the processor
COMPILE_SECONDS_PER_MIB = 4.0

_CACHED_GRAMMARS = 8


class Constraint:
    """The grammar's state for one answer. It is given only accepted tokens, so it never has to be wound back."""

    def __init__(self, matcher: "LLMatcher", ends: Collection[int]) -> None:
        self._matcher = matcher
        self._ends = ends

    def copy(self, ends: Collection[int] = ()) -> "Constraint":
        """`ends` are further tokens that end this answer."""
        return Constraint(self._matcher.deep_copy(), {*self._ends, *ends})

    def mask(self, width: int) -> np.ndarray:
        """The tokens that the grammar allows next, for logits of this width."""
        mask = mask_from(self._matcher.compute_bitmask(), width)
        set_allowed(mask, self._ends, self._matcher.is_accepting(), width)
        if self._matcher.is_error() or not mask.any():
            raise self._failure()
        return mask

    def add(self, token: int) -> bool:
        """Advance by one token. Returns whether the answer is now complete."""
        if token in self._ends:
            return True
        if not self._matcher.consume_token(token):
            raise self._failure()
        return self._matcher.is_stopped()

    def _failure(self) -> RequestError:
        cause = _cause(self._matcher) or "no token fits"
        return RequestError(f"the schema could not be enforced any further: {cause}. Simplify it.")


class Constraints:
    """Compiles constraints for one tokenizer. llguidance's index of it is slow to build, so that waits until needed."""

    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._ends = ends
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None
        self._cache: dict[str, Constraint] = {}  # by grammar, the oldest first

    def make(self, shape: Shape, tokens: Mapping[str, int] | None = None) -> Constraint:
        """`tokens` come from `control_tokens`. The result is cached and shared, so each answer must use a copy."""
        subject = shape.subject
        rules = Rules(tokens or {})
        lark = write_grammar(rules, shape)
        if (constraint := self._cache.get(lark)) is not None:
            return constraint
        if rules.may_be_slow:  # the subprocess has no tokenizer, so its markers are text
            _check_compile_time(write_grammar(Rules({}), shape), subject)
        constraint = Constraint(self._compile(lark, subject), self._ends)
        with self._lock:
            entries = [*self._cache.items(), (lark, constraint)]
            self._cache = dict(entries[-_CACHED_GRAMMARS:])
        return constraint

    def _compile(self, lark: str, subject: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed(), LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # only this finds out a schema that no value can begin
        if matcher.is_error():
            raise RequestError(f"{subject}: the {_noun(subject)} cannot be enforced: {_cause(matcher)}. Change it.")
        return matcher

    def control_tokens(self, added: Mapping[str, int]) -> dict[str, int]:
        """Those of these added tokens that llguidance tells from their spelling."""
        return {spelling: token for spelling, token in added.items() if self._indexed().is_special_token(token)}

    def _indexed(self) -> "LLTokenizer":
        with self._lock:
            if self._index is None:
                if not hasattr(self._tokenizer, "backend_tokenizer"):
                    raise RequestError("json_schema, regex, and forced or strict tools need a tokenizer.json.")
                from llguidance.hf import from_tokenizer

                end = self._tokenizer.eos_token_id
                if end is None:
                    end = min(self._ends, default=None)
                try:
                    self._index = from_tokenizer(self._tokenizer, eos_token=end)
                except ValueError as cause:
                    raise RequestError(f"no schema can be enforced with this model's tokenizer: {cause}") from cause
            return self._index


def _check_compile_time(lark: str, subject: str) -> None:
    seconds = COMPILE_SECONDS + COMPILE_SECONDS_PER_MIB * len(lark) / 2**20
    try:
        status = compile_in_subprocess(lark, seconds)
    except OSError as cause:
        raise RequestError(f"{subject}: no process could be started to check the {_noun(subject)}: {cause}.") from cause
    if status == -signal.SIGPROF:
        raise RequestError(
            f"{subject}: compiling the {_noun(subject)} takes more than its limit of {seconds:.1f} s of processor "
            "time. Simplify it."
        )
    if status:
        raise RequestError(
            f"{subject}: compiling the {_noun(subject)} ended its process with status {status}. Simplify it."
        )


def _noun(subject: str) -> str:
    return "pattern" if subject == "regex" else "schema"


def _cause(matcher: "LLMatcher") -> str:
    """llguidance's error, without its positions in the grammar and its advice on its own options."""
    first, *rest = matcher.get_error().split("\n")
    cause = first.rpartition("): ")[2].removeprefix("failed to compile JSON schema: ").partition(" Enable '")[0]
    cause += "".join(line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return "no value fits it" if cause.startswith("NoExtension") else cause.rstrip(".")[:300]
