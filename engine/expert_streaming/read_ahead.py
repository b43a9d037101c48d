"""Having the system read experts before they are needed."""

import fcntl
import os
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import SimpleQueue

from specloom.engine.expert_streaming.files import Descriptors
from specloom.weights.tensors import Extent

_ADVICE = 2**17  # bytes: Linux cuts longer advice to the device's read-ahead, which may be this short
_PATIENCE = 32
_F_RDADVISE = 44  # macOS


class ReadAhead:
    """Brings experts into the system's page cache in the background.

    They take no slot until they are needed, so a wrong guess evicts nothing, and no core copies them in vain.
    """

    def __init__(self) -> None:
        self._pending: deque[Extent] = deque()
        self._go_on: SimpleQueue[bool] | None = None  # unlike an executor, it has no lock for Ctrl-C to leave held
        self._all_cached = 0  # calls in a row that have found nothing to read

    def skip_turn(self) -> bool:
        """Counts a turn, and says whether to leave out its `want`. A page cache that has everything is asked less."""
        if self._all_cached < _PATIENCE:
            return False
        self._all_cached += 1
        return self._all_cached % _PATIENCE > 0

    def want(self, experts: Iterable[Sequence[Extent]]) -> None:
        """These, in order, take the place of any that are still waiting."""
        self._pending.clear()
        # The read itself will report a file at fault, and a process that is ending starts no thread.
        with suppress(OSError, RuntimeError), Descriptors() as opened:
            for extents in experts:
                path, start, length = extents[0]
                if not in_page_cache(opened[path], start + length // 2):
                    self._pending.extend(extents)
            self._all_cached = 0 if self._pending else self._all_cached + 1
            if self._pending:
                self._wake()

    def _wake(self) -> None:
        """Advice blocks while the disk's queue is full, so a thread gives it. That ends with this object."""
        if self._go_on is None:
            go_on: SimpleQueue[bool] = SimpleQueue()
            weakref.finalize(self, go_on.put, False)
            threading.Thread(target=_work, args=(go_on, self._pending), name="specloom-read-ahead", daemon=True).start()
            self._go_on = go_on
        self._go_on.put(True)


def in_page_cache(descriptor: int, position: int) -> bool:
    """False also where the system cannot say."""
    try:
        return hasattr(os, "RWF_NOWAIT") and os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT) == 1
    except OSError:
        return False


def _work(go_on: SimpleQueue[bool], pending: deque[Extent]) -> None:
    while go_on.get():
        _advise(pending)


def _advise(pending: deque[Extent]) -> None:
    with suppress(IndexError, OSError):
        while True:
            path, start, length = pending.popleft()
            with open(path, "rb", buffering=0) as file:
                if sys.platform == "darwin":
                    fcntl.fcntl(file, _F_RDADVISE, struct.pack("qi4x", start, length))
                else:
                    for first in range(start, start + length, _ADVICE):
                        size = min(_ADVICE, start + length - first)
                        os.posix_fadvise(file.fileno(), first, size, os.POSIX_FADV_WILLNEED)
