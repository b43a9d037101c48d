"""Reading weights on the native kernels' thread pool. Reads and copies release the GIL, so they spread over cores.

A pool of Python threads would do worse in two ways. The kernels' threads spin while they wait for a streamed
expert, so its readers would compete with them for the cores. And torch would give each reader an OpenMP pool of its
own, which it does not do for a thread that is already in one.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from specloom.kernels.cpu import library
from specloom.kernels.cpu.threads import thread_count


def run_together(calls: Iterable[Callable[[], None]], most: int | None = None) -> None:
    """Makes the calls in parallel, on no more than `most` threads. The caller is one of them.

    The first failure cancels the calls that have not begun. It is raised once the running ones have ended.
    """
    waiting = deque(calls)
    threads = min(thread_count(), most or len(waiting), len(waiting))
    if threads <= 1 or not _kernels_are_built():
        for call in waiting:
            call()
        return
    errors: list[BaseException] = []

    def worker() -> Iterator[None]:
        try:
            yield
            while not errors and (call := _take(waiting)):
                call()
        except BaseException as error:
            errors.append(error)

    # ctypes drops an exception that leaves a callback, and Ctrl-C can raise one before a function reaches its `try`.
    # So each worker is a generator that is paused inside its `try`, and the callback resumes one with built-ins alone.
    workers = [worker() for _ in range(threads)]
    for each in workers:
        next(each)
    resume_one = partial(next, map(next, workers), None)
    library.load("portable").call_on_threads(resume_one, threads)
    if errors:
        raise errors[0]


def _take(waiting: deque[Callable[[], None]]) -> Callable[[], None] | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


@cache
def _kernels_are_built() -> bool:
    return bool(library.instruction_sets())
