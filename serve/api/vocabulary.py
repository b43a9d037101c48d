"""Single tokens as bytes and as text, which log-probabilities are reported by."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space that begins a text, so a token is read after another.
        self._lead = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._lead_text = self.decode(self._lead)
        self._size = 0 if tokenizer is None else len(tokenizer)
        added = {} if tokenizer is None else tokenizer.added_tokens_decoder
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.bytes = cache(self._bytes)

    def decode(self, tokens: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def text(self, token: int) -> str:
        """Tokens that are not text get names that tell them apart."""
        if not (data := self.bytes(token)):
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _bytes(self, token: int) -> bytes:
        if token >= self._size:  # a head may have more rows
            return b""
        text = self.decode([*self._lead, token]).removeprefix(self._lead_text)
        if "\ufffd" in text:
            symbols = self._tokenizer.convert_ids_to_tokens(token)
            if match := _ONE_BYTE.fullmatch(symbols):
                return bytes.fromhex(match[1])
            if all(symbol in _BYTE_OF for symbol in symbols):
                return bytes(_BYTE_OF[symbol] for symbol in symbols)
        return text.encode()


class Offsets:
    """Where in a text each token begins, in characters. The parts of one character share its place."""

    def __init__(self, vocabulary: Vocabulary, start: int = 0) -> None:
        self._vocabulary = vocabulary
        self._position = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: Iterable[int], prompt: str | None = None) -> Iterator[int]:
        """An answer shows no special token. A `prompt` may, but not the one or the space that its tokenizer added."""
        for token in tokens:
            data = self._vocabulary.bytes(token)
            special = token in self._vocabulary.special
            if special and not (prompt and prompt.startswith(data.decode(errors="replace"), self._position)):
                data = b""
            if prompt is not None and not prompt.startswith(" ", self._position):
                data = data.removeprefix(b" ")
            if data and data[0] & 0xC0 != 0x80:  # it does not continue a character, so an unfinished one stands alone
                self._position += len(self._decoder.decode(b"", final=True))
            yield self._position if prompt is None else min(self._position, len(prompt))
            self._position += len(self._decoder.decode(data))
