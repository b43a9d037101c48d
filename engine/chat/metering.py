"""Limits on the time and memory that a chat template may use for one request."""

import sys
import time
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from types import MethodType
from typing import Any, NoReturn

from specloom.errors import RequestError

BASE_SECONDS = 1.0  # of the processor
SECONDS_PER_VALUE = 1e-4
SECONDS_PER_PAIR = 1.6e-5  # of messages: several published templates look at all of them for each
MAX_SECONDS = 20.0
BASE_SIZE = 2**21  # characters
GROWTH = 16  # characters for each that the template is given
TURNOVER = 128  # a rendering may allocate this many times the size limit in all, counting what it frees
MAX_BITS = 128
MAX_CALL_DEPTH = 128

ITEM = 16  # the size of a number, and of a place in a list
_CONTAINERS = (dict, list, tuple, set, ItemsView, KeysView, ValuesView)


class TemplateTooCostly(RequestError):
    """The chat template has passed one of its limits."""


class Meter:
    """Measures what a template uses, and raises `TemplateTooCostly` at a limit. It serves one thread.

    The time limit covers all of a request's renderings together. The size limits apply to each rendering.
    """

    def __init__(self) -> None:
        self._spent = 0.0  # seconds, by earlier renderings
        self._started = 0.0
        self._seconds = BASE_SECONDS
        self._next_check = 0.0
        self._given: dict[int, int] = {}  # the sizes of the variables' lists and dicts, by id
        # The sizes of dicts that the template made, by id. Each dict is kept, so that its id is not used again.
        self._parts: dict[int, tuple[int, Any]] = {}
        self._parts_size = 0
        self._values = 0
        self._written = 0
        self._made = 0
        self.size_limit = BASE_SIZE
        self.depth = 0

    def begin(self, variables: dict[str, Any]) -> None:
        """Starts a rendering. The limits grow with what the template is given."""
        self._given = {}
        self._values = 0
        self._written = 0
        self._made = 0
        self.size_limit = BASE_SIZE + GROWTH * self._measure_given(variables)
        seconds = BASE_SECONDS + SECONDS_PER_VALUE * self._values + SECONDS_PER_PAIR * len(variables["messages"]) ** 2
        self._seconds = max(self._seconds, min(MAX_SECONDS, seconds))
        self._started = time.thread_time()

    def end(self) -> None:
        self._spent += time.thread_time() - self._started
        self._forget_parts()

    def check_time(self) -> None:
        # The thread's clock is slow to read. It never outruns the wall clock, so that one says when to look again.
        if time.monotonic() >= self._next_check:
            left = self._seconds - self._spent - (time.thread_time() - self._started)
            if left <= 0:
                refuse(f"ran past its limit of {self._seconds:.1f} s of processor time for these messages")
            self._next_check = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > self.size_limit:
            refuse(f"makes a text or list past its limit of {self.size_limit:,} characters for these messages")

    def check_result(self, value: Any) -> Any:
        """Checks the result of an operation, and returns it."""
        self.check_time()
        if type(value) is bool or id(value) in self._given:
            return value
        check_number(value)
        self.check_size(self.size(value))
        self._made += sys.getsizeof(value)
        if self._made > TURNOVER * self.size_limit:
            refuse(f"uses memory past its limit of {TURNOVER * self.size_limit:,} bytes for these messages")
        return value

    def check_output(self, value: Any) -> Any:
        """Checks what the template prints, also within a macro or a block, and returns it."""
        self.check_time()
        self._written += self.size(value) + 1
        self.check_size(self._written)
        return value

    def check_items(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items of a lazy filter, which together are held to the limit of one list."""
        total = 0
        for item in items:
            self.check_time()
            total += ITEM + self.size(item)
            self.check_size(total)
            yield item

    def size(self, value: Any) -> int:
        """Roughly how many characters `value` prints as. A part that it holds twice counts twice."""
        if isinstance(value, str | bytes):
            return len(value)
        if (known := self._given.get(id(value))) is not None:
            return known
        if isinstance(value, range):
            return ITEM * len(value)
        if isinstance(value, MethodType):  # it prints with its object
            return self.size(value.__self__)
        if not isinstance(value, _CONTAINERS):
            return ITEM
        self.check_time()
        total = ITEM
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        for part in parts:
            known_part = self._parts.get(id(part))
            total += ITEM + (known_part[0] if known_part else self._measure_part(part))
            if total > self.size_limit:
                break
        self.check_size(total)
        return total

    def _measure_part(self, part: Any) -> int:
        """The size of a part. Those of dicts are cached: a template grows a list by copying it, so they recur."""
        size = self.size(part)
        if isinstance(part, dict):
            self._parts_size += size
            if self._parts_size > self.size_limit:
                self._forget_parts()
            self._parts[id(part)] = (size, part)
        return size

    def _forget_parts(self) -> None:
        self._parts = {}
        self._parts_size = 0

    def _measure_given(self, value: Any) -> int:
        self._values += 1
        if not isinstance(value, dict | list):
            return len(value) if isinstance(value, str) else ITEM
        if isinstance(value, dict):
            size = sum(2 * ITEM + self.size(key) + self._measure_given(part) for key, part in value.items())
        else:
            size = sum(ITEM + self._measure_given(part) for part in value)
        self._given[id(value)] = ITEM + size
        return ITEM + size


def check_number(value: Any) -> None:
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        refuse(f"computes with a number past its limit of {MAX_BITS} bits")


def refuse(what: str) -> NoReturn:
    raise TemplateTooCostly(f"the chat template {what}. Mend the checkpoint's template, or send a prompt of text.")
