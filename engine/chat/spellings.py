"""Escaping special tokens: where a caller's text spells one, such as <|im_end|>, it is tokenised as ordinary text.

So are the other added tokens that a chat is marked with, such as <tool_call>, in what a user or a tool has written.

The template is rendered with a mark after each of the caller's characters that could be part of such a spelling. In
the result, a spelling that holds a mark came from the caller, however the template has cut and joined the strings.
"""

import os
import re
import secrets
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from tokenizers import AddedToken, Tokenizer

from specloom.engine.chat.values import Allowance
from specloom.errors import RequestError

MAX_MARKS = 2**18

_TAG = re.compile(r"[<\[][^<>\[\]\s]{1,60}[>\]]")


def new_mark() -> str:
    """A number that a caller cannot guess. It is digits, since no filter of a template escapes or changes them."""
    return str(10**30 + secrets.randbelow(9 * 10**30))


class Spellings:
    """The spellings of one tokenizer's special tokens."""

    def __init__(self, tokenizer: Any, markers: Collection[str] = ()) -> None:
        """`markers` are added tokens that are not special."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.ids: dict[str, int] = {t.content: index for index, t in added.items() if t.special and t.content}
        self.ordinary = {token.content for token in added.values() if not token.special}
        self._markers = self.ordinary.intersection(markers)
        self._guarded = self._markers.union(self.ids)
        self._tokens = {index: token for index, token in added.items() if token.content in self._guarded}
        self._special = set(self.ids.values())
        whole = _any_of(sorted(self._guarded)) or "(?!)"
        first = _signs(text[0] for text in self._guarded)
        later = _signs(text[1:2] + text[-1] for text in self._guarded)
        self._whole = re.compile(whole)
        # Of a run such as <<<, only the last sign is marked: a spelling that begins in the run takes that one in.
        self._possible = re.compile(rf"{whole}|({first})(?!\1)|\A\s*{later}")
        self._lock = threading.Lock()
        self._escaping: _EscapingTokenizer | None = None

    def markers(self, mark: str, template: str) -> Iterator[Callable[[bool, str], str]]:
        """Ways to mark a string, given whether it may hold markers.

        The first is thorough; the second is less likely to mislead the template.
        """
        tags = self.ordinary.union(_TAG.findall(template))  # such as </think>, which the template looks for
        marks = Allowance(
            MAX_MARKS,
            f"the messages, tools and variables have more than the limit of {MAX_MARKS:,} signs, such as < or [, "
            "that could begin a special token. Shorten them.",
        )

        def possible(trusted: bool, found: re.Match[str]) -> str:
            marks.spend(1)
            tag = _TAG.match(found.string, found.start())
            if (trusted and found[0] in self._markers) or (tag and found[0] not in self._guarded and tag[0] in tags):
                return found[0]
            return found[0] + mark

        def whole(trusted: bool, found: re.Match[str]) -> str:
            return found[0] if trusted and found[0] in self._markers else found[0][0] + mark + found[0][1:]

        yield lambda trusted, text: self._possible.sub(partial(possible, trusted), text)
        yield lambda trusted, text: self._whole.sub(partial(whole, trusted), text)

    def encode(self, text: str, marks: Sequence[int]) -> list[int]:
        """The ids of a prompt. `marks` are the positions in `text`, in order, that follow a caller's character."""
        own: list[re.Match[str]] = []  # the spellings that the template wrote
        callers: list[re.Match[str]] = []
        for found in self._whole.finditer(text):
            if bisect_right(marks, found.start()) < bisect_right(marks, found.end()):
                callers.append(found)
            else:
                own.append(found)
        special = sum(found[0] in self.ids for found in own)
        if not callers:
            ids = self._plain(text)
            if self._count(ids) <= special:  # else normalising the text has made a spelling
                return ids
        if hasattr(self._tokenizer, "backend_tokenizer"):
            with self._lock:
                self._escaping = self._escaping or _EscapingTokenizer(self._tokenizer.backend_tokenizer, self._tokens)
            ids = self._escaping.encode(text, own)
        else:
            cuts = [0, *(found.start() + 1 for found in callers), len(text)]
            ids = [token for start, end in pairwise(cuts) for token in self._plain(text[start:end])]
        if self._count(ids) > special:
            raise RequestError("the messages spell a special token, which this tokenizer cannot keep as text.")
        return ids

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)  # a template writes its own

    def _count(self, ids: list[int]) -> int:
        unknown = self._tokenizer.unk_token_id
        return sum(token in self._special and token != unknown for token in ids)


class _EscapingTokenizer:
    """A copy of a tokenizer that knows the guarded tokens only by secret names, so their spellings are plain text.

    The original cannot be changed to do this, since threads share it.
    """

    def __init__(self, original: Tokenizer, tokens: dict[int, Any]) -> None:
        secret = new_mark()
        self._names = {token.content: f"<{secret}:{index}>" for index, token in tokens.items()}
        self._core = Tokenizer.from_str(original.to_str())
        self._core.no_padding()
        self._core.no_truncation()
        self._core.add_special_tokens([token.content for token in tokens.values() if not token.special])
        self._core.add_tokens(
            [
                AddedToken(self._names[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in tokens.values()
            ]
        )
        self._core.encode_special_tokens = True
        self._ids = {self._core.token_to_id(self._names[token.content]): index for index, token in tokens.items()}

    def encode(self, text: str, own: Sequence[re.Match[str]]) -> list[int]:
        parts = []
        end = 0
        for found in own:
            parts += [text[end : found.start()], self._names[found[0]]]
            end = found.end()
        ids = self._core.encode("".join([*parts, text[end:]]), add_special_tokens=False).ids
        return [self._ids.get(token, token) for token in ids]


def _any_of(texts: list[str]) -> str:
    """A pattern for the longest of the sorted `texts` that matches. It is a tree, so that thousands match quickly."""
    branches = []
    for _, group in groupby(filter(None, texts), key=lambda text: text[0]):
        alike = list(group)
        shared = os.path.commonprefix(alike)  # noqa: RUF071
        branches.append(re.escape(shared) + _any_of([text[len(shared) :] for text in alike]))
    if not branches:
        return ""
    optional = "?" if "" in texts else ""
    return f"(?:{'|'.join(branches)}){optional}"


def _signs(texts: Iterator[str]) -> str:
    """A pattern for any punctuation that is in `texts`."""
    signs = {sign for text in texts for sign in re.findall(r"[^\w\s]", text)}
    return f"[{re.escape(''.join(sorted(signs)))}]" if signs else "(?!)"
