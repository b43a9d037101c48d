"""Spreading examples over the processor's cores, with results in order so that a run is the same either way."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import torch

WORTH_FORKING = 100  # examples
MAX_WORKERS = 8

ResultT = TypeVar("ResultT")

_work: Callable[[bytes], Any]  # in a worker: inherited by the fork, since a user's class may not pickle


def worker_count(examples: int) -> int:
    """Forking is safe only on Linux, and with no GPU in use."""
    if examples < WORTH_FORKING or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return 1 if torch.cuda.is_available() else min(MAX_WORKERS, len(os.sched_getaffinity(0)))


def in_order(work: Callable[[bytes], ResultT], items: Iterator[bytes], workers: int) -> Generator[ResultT, None, None]:
    """`work` for each item, in order. Close the generator to end the workers.

    torch must be set to one thread, since a forked process does not inherit the others.
    """
    if workers == 1:
        yield from map(work, items)
        return
    yield from map(work, islice(items, 1))  # before the fork, so that every worker inherits what it imports
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,))
    try:
        pending = deque(pool.submit(_run, item) for item in islice(items, 4 * workers))
        while pending:
            pending.extend(pool.submit(_run, item) for item in islice(items, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[bytes], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them


def _run(item: bytes) -> Any:
    return _work(item)
