"""Holding an answer to a grammar, by llguidance."""

import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from specloom.engine.chat.grammar import Grammar
from specloom.engine.chat.schemas import Schema
from specloom.engine.chat.tools import Tools
from specloom.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Constraint:
    """For one request. It sees only tokens that stand, so guesses and recomputing never need it wound back."""

    def __init__(self, matcher: "LLMatcher", ends: Collection[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._ends)

    def masked(self, logits: Tensor) -> Tensor:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)  # padded, if the head is wider
        allowed[[token for token in self._ends if 0 <= token < len(allowed)]] = self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            raise self._failure()
        return torch.from_numpy(np.where(allowed, logits.float().cpu().numpy(), np.float32("-inf")))

    def add(self, token: int) -> bool:
        """Whether the answer is now complete."""
        if token in self._ends:
            return True
        if not self._matcher.consume_token(token):
            raise self._failure()
        return self._matcher.is_stopped()

    def _failure(self) -> RequestError:
        cause = _cause(self._matcher) or "no token fits"
        return RequestError(f"the schema could not be enforced any further: {cause}. Simplify it.")


class Constraints:
    """Makes them for one tokenizer, whose index for llguidance is slow to build and is built when first needed."""

    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        self._tokenizer, self._ends = tokenizer, ends
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    def make(
        self, schema: Schema | None, tools: Tools | None = None, thinking: Sequence[str] = (), opened: bool = False
    ) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        lark = Grammar(self._token_of).write(thinking, opened, schema, tools)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed(), LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # only this finds out a schema that no value can begin
        if matcher.is_error():
            names = ["tools"] * bool(tools) + ["json_schema"] * (schema is not None)
            raise RequestError(f"{' or '.join(names)}: the schema cannot be enforced: {_cause(matcher)}.")
        return Constraint(matcher, self._ends)

    def _token_of(self, marker: str) -> int | None:
        index = self._indexed()
        token = self._tokenizer.backend_tokenizer.token_to_id(marker)
        return token if token is not None and index.is_special_token(token) else None

    def _indexed(self) -> "LLTokenizer":
        with self._lock:
            if self._index is None:
                if not hasattr(self._tokenizer, "backend_tokenizer"):
                    raise RequestError("json_schema and a forced tool_choice need a model with a tokenizer.json.")
                from llguidance.hf import from_tokenizer

                end = self._tokenizer.eos_token_id
                try:
                    self._index = from_tokenizer(
                        self._tokenizer, eos_token=min(self._ends, default=None) if end is None else end
                    )
                except ValueError as cause:
                    raise RequestError(f"no schema can be enforced with this model's tokenizer: {cause}") from cause
            return self._index


def _cause(matcher: "LLMatcher") -> str:
    """In the caller's terms: llguidance adds places in the grammar, and advice on options of its own."""
    first, *rest = matcher.get_error().split("\n")
    cause = first.rpartition("): ")[2].removeprefix("failed to compile JSON schema: ").partition(" Enable '")[0]
    cause += "".join(line.removeprefix("error:") for line in rest if line.startswith("error:"))
    return "no value fits it" if cause.startswith("NoExtension") else cause.rstrip(".")[:300]
