"""Tokens to text, a piece at a time."""

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4  # tokens of the prompt, without which some tokenizers drop the first word's space
_CHARACTER = 4  # tokens, at most


class Detokenizer:
    """Holds back what is not yet certain: part of a character, or the start of a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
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
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
