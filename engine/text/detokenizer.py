"""Tokens to text, a piece at a time. The pieces add up to what transformers decodes from all of the tokens."""

import os
import re
from collections import deque
from collections.abc import Container, Mapping, Sequence
from itertools import pairwise
from typing import Any

from tokenizers.models import BPE

from specloom.engine.text.stops import StopStrings

FLAG = "\ud800"  # stands before a control token's spelling. No decoded text has half of a surrogate pair

_CONTEXT = 8  # earlier tokens that are decoded with new ones, since a token's text depends on its neighbours
_UNFINISHED = 3  # bytes of a character, at most
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CLEANUP_STARTS = " 'nrv"  # all but the last character of what transformers' clean-up joins: " .", " n't", " 've"


class Detokenizer:
    """Holds back what is not yet certain: part of a character, a space that may be cleaned up, or part of a stop."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str], hidden: Container[int] | None = None
    ) -> None:
        """`hidden` are the tokens that have no text. By default they are the special ones."""
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._stops = StopStrings(stops)
        self._core = getattr(tokenizer, "backend_tokenizer", None)  # None for one that is written in Python
        self._cleans_up = _cleans_up(tokenizer)
        self._text = ""  # of the tokens that are remembered
        self._uncertain = ""  # decoded, but a later token may change it
        self._uncleaned = ""
        self._controls: Mapping[int, str] = {}
        self._flags: deque[int] = deque()  # their places in the answer's text
        self._certain_length = 0
        self._passed_length = 0
        self._begin_after(prompt)

    @property
    def stopped(self) -> str | None:
        """The stop string that has been found."""
        return self._stops.found

    def look_for_stops(self, active: bool) -> None:
        self._stops.active = active

    def stand_alone(self) -> None:
        """For a new turn of a chat, which is decoded without the prompt, and so without a space that would join it."""
        self._begin_after(())

    def keep_spaces(self) -> None:
        """For an answer that a grammar holds, which the tokenizer's clean-up could make invalid."""
        self._cleans_up = False

    def flag(self, controls: Mapping[int, str]) -> None:
        """From now on, put FLAG before these tokens, which are given with their spellings."""
        self._controls = controls

    def add(self, token: int) -> str:
        return self._with_flags(self._add(token))

    def finish(self) -> str:
        return "" if self.stopped else self._with_flags(self._stops.finish(self._rest()))

    def _with_flags(self, text: str) -> str:
        start = self._passed_length
        self._passed_length += len(text)
        places = [0]
        while self._flags and self._flags[0] < self._passed_length:
            places.append(max(0, self._flags.popleft() - start))
        return FLAG.join(text[begin:end] for begin, end in pairwise([*places, len(text)]))

    def _add(self, token: int) -> str:
        if self._tokenizer is None:
            return ""
        if self._hidden is not None and token in self._hidden:
            return self._pass_over(token)
        text = self._decode([*self._tokens, token])
        if text == self._text and self._is_skipped(token):
            return self._pass_over(token)
        self._tokens.append(token)
        new = self._new_part(text)
        held = min(len(new), self._uncertain_length(token, text))
        self._text = text
        self._uncertain = new[len(new) - held :]
        if held < len(new):
            self._settled = [text[: len(text) - held]]
            self._prompt_tokens = 0
            self._shorten()
        certain = self._cleaned(new[: len(new) - held])
        self._certain_length += len(certain)
        if token in self._controls:
            self._flags.append(self._certain_length + len(self._rest()) - len(self._controls[token]))
        return self._stops.add(certain, self._rest().rstrip(_REPLACEMENT))

    def _begin_after(self, prompt: Sequence[int]) -> None:
        count = _CONTEXT
        while count < len(prompt) and not self._decode(prompt[-count:]):
            count *= 2
        # Cut within a character, the prompt's bytes would spoil those that follow them.
        tails = [prompt[-count - extra :] for extra in range(_UNFINISHED + 1)]
        tail = next((tail for tail in tails if not self._decode(tail).startswith(_REPLACEMENT)), tails[0])
        self._tokens = list(tail)
        self._prompt_tokens = len(tail)  # until some of the answer is settled
        self._text = self._decode(tail)
        self._settled = [self._text]  # the ways in which the text that has been dealt with may read
        if self._text.endswith(_REPLACEMENT):  # the answer may finish the prompt's last character
            shorter = [self._decode(tail[:-count]) for count in range(1, _UNFINISHED + 1)]
            self._settled += [self._text[:-1], *shorter]

    def _new_part(self, text: str) -> str:
        for settled in self._settled:
            if text.startswith(settled):
                return text[len(settled) :]
        if self._prompt_tokens:  # invalid bytes of the answer have spoilt the prompt's last ones
            return self._decode(self._tokens[self._prompt_tokens :])
        return text[len(self._settled[0]) :]

    def _uncertain_length(self, token: int, text: str) -> int:
        """How many characters at the end of `text` the tokens after `token` may change."""
        unfinished = min(_UNFINISHED, len(text) - len(text.rstrip(_REPLACEMENT)))
        if self._core is None:  # Python may rewrite a word once it sees the next, as with "un@@ do"
            return max(unfinished, len(text) - len(os.path.commonprefix([text, self._text])))  # noqa: RUF071
        if _BYTE_TOKEN.fullmatch(self._core.id_to_token(token) or ""):
            return len(text)  # one invalid byte turns a whole run of byte tokens into replacement characters
        return unfinished

    def _shorten(self) -> None:
        """Forgets early tokens, so that the work for a token does not grow with the answer."""
        if len(self._tokens) < 2 * _CONTEXT:
            return
        tail = self._tokens[-_CONTEXT:]
        text = self._decode(tail)
        if len(text) > len(self._uncertain) and text.endswith(self._uncertain):
            self._tokens = tail
            self._text = text
            self._settled = [text.removesuffix(self._uncertain)]

    def _cleaned(self, text: str) -> str:
        if not self._cleans_up:
            return text
        text = self._uncleaned + text
        space = text.find(" ", len(text.rstrip(_CLEANUP_STARTS)))
        end = len(text) if space < 0 else space
        self._uncleaned = text[end:]
        return self._tokenizer.clean_up_tokenization(text[:end])

    def _rest(self) -> str:
        """The text that is held back, as it would read if the answer ended here."""
        text = self._uncleaned + self._uncertain
        return self._tokenizer.clean_up_tokenization(text) if self._cleans_up else text

    def _is_skipped(self, token: int) -> bool:
        """Whether decoding leaves it out, as a special token or one that the tokenizer lacks."""
        if not self._is_known(token):
            return True
        return not self._decode([token]) and bool(self._tokenizer.decode([token], skip_special_tokens=False))

    def _is_known(self, token: int) -> bool:
        """A model's head may have more rows than its tokenizer has tokens."""
        return token < len(self._tokenizer) if self._core is None else self._core.id_to_token(token) is not None

    def _pass_over(self, token: int) -> str:
        if not self._is_known(token):
            return ""
        return self._stops.add_hidden(self._tokenizer.convert_ids_to_tokens(token), self._rest())

    def _decode(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return ""
        if self._hidden is not None:
            tokens = [token for token in tokens if token not in self._hidden]
        if self._core is None:  # it would raise an error for a token that it lacks
            size = len(self._tokenizer)
            tokens = [token for token in tokens if token < size]
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=self._hidden is None, clean_up_tokenization_spaces=False
        )


def unflagged(text: str) -> str:
    return text.replace(FLAG, "")


def _cleans_up(tokenizer: Any) -> bool:
    """Whether transformers removes spaces before punctuation. Its later releases spare BPE, unless they are forced."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    if hasattr(tokenizer, "backend_tokenizer") and isinstance(tokenizer.backend_tokenizer.model, BPE):
        return getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True)
    return True
