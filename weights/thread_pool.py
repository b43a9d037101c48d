"""Running Python calls on the threads that compute.

They are idle while experts are fetched, but they wait by spinning, so other threads would have to fight them for
the cores. And within their own team, torch does not divide each call among further threads.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from specloom.kernels.cpu.threads import thread_count

_Member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_together(calls: Iterable[Callable[[], None]], most: int | None = None) -> None:
    """Every call has ended when this does. The first error, or an interrupt, stops the others from starting.

    At `most` so many threads take part, the caller among them.
    """
    waiting = deque(calls)
    errors = list[BaseException]()
    threads = min(thread_count(), most or len(waiting), len(waiting))
    if threads <= 1 or (parallel := _parallel()) is None:
        for call in waiting:
            call()
        return

    def member() -> Iterator[None]:
        try:
            yield
            while not errors and (call := _take(waiting)):
                call()
        except BaseException as error:
            errors.append(error)

    # An exception cannot cross the C call. So each thread resumes a generator that is inside its `try` already,
    # through built-ins alone, which leaves no line at which Ctrl-C could be lost.
    members = [member() for _ in range(threads)]
    for each in members:
        next(each)
    parallel(_Member(partial(next, map(next, members))), None, threads, 0)
    if errors:
        raise errors[0]


def _take(waiting: deque[Callable[[], None]]) -> Callable[[], None] | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


@cache
def _parallel() -> Any:
    """The entry to a parallel region in the OpenMP runtime that torch has loaded, if it has loaded one."""
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes = [_Member, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        entry.restype = None
    return entry
