"""Tokens to text, a piece at a time."""

from collections.abc import Container, Sequence
from typing import Any

_CONTEXT = 4  # tokens of the prompt, without which some tokenizers drop the first word's space
_CHARACTER = 4  # tokens, at most


class Detokenizer:
    """Holds back what is not yet certain: part of a character, or the start of a stop string."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str], hidden: Container[int] | None = None
    ) -> None:
        """`hidden` are the tokens that have no text. By default they are the special ones."""
        self._tokenizer, self._stops, self._hidden = tokenizer, stops, hidden
        # Those already turned to text come first. Cut within a character, they would spoil the bytes that follow.
        tails = [list(prompt[-count:]) for count in range(_CONTEXT, _CONTEXT + _CHARACTER)]
        self._tokens = next((tail for tail in tails if not self._decode(tail).startswith("\ufffd")), tails[0])
        self._done = len(self._tokens)
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._tokens.append(token)
        return self._release(final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(final=True)

    def _release(self, final: bool) -> str:
        old, new = self._decode(self._tokens[: self._done]), self._decode(self._tokens)
        if final or (len(new) > len(old) and not new.endswith("\ufffd")):
            # A prompt that ends within a character decodes differently once that is complete.
            self._held += new[len(old if new.startswith(old) else old.rstrip("\ufffd")) :]
            self._tokens = self._tokens[self._done :]
            self._done = len(self._tokens)
        text = self._held
        if not self._stops:
            self._held = ""
            return text
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = len(text) if final else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        if self._hidden is not None:
            tokens = [token for token in tokens if token not in self._hidden]
        return self._tokenizer.decode(
            tokens, skip_special_tokens=self._hidden is None, clean_up_tokenization_spaces=False
        )
