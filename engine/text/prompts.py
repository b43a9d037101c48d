"""Prompts of text or token ids, and the tokens that end an answer."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from specloom.errors import ConfigError, RequestError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_TAIL = 16  # tokens: longer than the opening of an answer in any template
_SLICE = 2**16  # characters
_SEAM = 64  # tokens: more than cutting a text in two can add


class PromptTooLong(RequestError):
    """It leaves no room in the context, or in the memory budget."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens  # that the prompt has, at least


def end_tokens(tokenizer: Any, *configs: Mapping[str, Any]) -> frozenset[int]:
    """Every one that any source names: a config's is often not the end of a turn."""
    named = [getattr(tokenizer, "eos_token_id", None), *(config.get("eos_token_id") for config in configs)]
    tokens = [token for value in named for token in (value if isinstance(value, list | tuple) else [value])]
    for token in tokens:
        if token is not None and type(token) is not int:
            raise ConfigError(f"the config or generation config has {token!r:.40} as eos_token_id. Give a token id.")
    return frozenset(token for token in tokens if token is not None)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def encode(prompt: Any, tokenizer: Any) -> list[int]:
    """Text, as it is, or token ids."""
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise RequestError(f"a prompt is text, token ids or chat messages, not a {type(prompt).__name__}.")
    if len(prompt) == 0:
        raise RequestError("the prompt is empty.")
    if tokenizer is None and (isinstance(prompt, str) or is_chat(prompt)):
        raise RequestError("this model has no tokenizer, so a prompt must be token ids.")
    return tokenizer.encode(require_unicode(prompt), verbose=False) if isinstance(prompt, str) else token_ids(prompt)


def refuse_far_too_long(text: str, tokenizer: Any, longest: int) -> None:
    """A tokenizer needs over 100 bytes a character, so text that may be far too long is first counted in slices."""
    count = 0
    for start in range(0, len(text), _SLICE) if len(text) > max(_SLICE, 4 * longest) else ():
        count += len(tokenizer.encode(require_unicode(text[start : start + _SLICE]), verbose=False)) - _SEAM
        if count > longest:
            raise PromptTooLong(
                f"the prompt has over {count:,} tokens, but the context holds {longest:,}. Shorten the prompt.", count
            )


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not valid Unicode.") from None
    return text


def boundaries(ids: list[int]) -> set[int]:
    """It may be a chat that the caller has templated, whose last few tokens the next turn rewrites."""
    return {len(ids), len(ids) - _TAIL} if len(ids) >= 4 * _TAIL else {len(ids)}


def token_ids(values: Sequence[Any]) -> list[int]:
    for value in values:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            advice = " For several prompts, use generate_batch." * isinstance(value, str | list)
            raise RequestError(f"a token id is a whole number, not {value!r:.40}.{advice}")
    return [operator.index(value) for value in values]


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    if not ids:
        raise RequestError("the prompt is empty.")
    if min(ids) < 0 or max(ids) >= vocabulary:
        bad = next(token for token in ids if not 0 <= token < vocabulary)
        raise RequestError(f"token id {bad} is outside the vocabulary, which runs from 0 to {vocabulary - 1}.")
