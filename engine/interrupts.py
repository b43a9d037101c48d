"""Holding Ctrl-C back while the engine's books are half written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class Shield:
    """Within it, SIGINT waits until the end or until it is `lifted`. Only the main thread gets signals."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._pending = self._lifted = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            self._deliver(None)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._lifted = True
        try:
            self._deliver(None)
            yield
        finally:
            self._lifted = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending = True
        if self._lifted:
            self._deliver(frame)

    def _deliver(self, frame: FrameType | None) -> None:
        if self._pending:
            lifted, self._pending, self._lifted = self._lifted, False, False  # a second one waits for the clean-up
            self._handler(signal.SIGINT, frame)
            self._lifted = lifted
