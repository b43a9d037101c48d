"""Which tokens may be drawn: a bit for each, in int32 words, the lowest bit first."""

from collections.abc import Iterable

import numpy as np


def mask_from(bits: bytes, width: int) -> np.ndarray:
    """For logits of this `width`. Tokens past the given bits are left out, and so are bits past the logits."""
    mask = np.frombuffer(bytearray(bits[: 4 * _words(width)]).ljust(4 * _words(width), b"\0"), np.int32)
    mask.view(np.uint32)[-1] &= 2**32 - 1 >> -width % 32
    return mask


def every_token(width: int) -> np.ndarray:
    return mask_from(b"\xff" * 4 * _words(width), width)


def set_allowed(mask: np.ndarray, tokens: Iterable[int], allowed: bool, width: int) -> None:
    words = mask.view(np.uint32)
    for token in tokens:
        if 0 <= token < width:
            others = int(words[token // 32]) & ~(1 << token % 32)
            words[token // 32] = others | allowed << token % 32


def without(tokens: Iterable[int], mask: np.ndarray | None, width: int) -> np.ndarray | None:
    """A mask with these tokens left out, unless there would be no others."""
    fewer = every_token(width) if mask is None else mask.copy()
    set_allowed(fewer, tokens, False, width)
    return fewer if fewer.any() else mask


def _words(width: int) -> int:
    return -(-width // 32)
