"""How other threads see that a step makes progress, and how they end one early."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StepAbandoned(BaseException):
    """Leaves a step that nobody wants any more. Like KeyboardInterrupt, it is no fault."""


class Heartbeat:
    """A runner beats it between the launches of a step."""

    def __init__(self) -> None:
        self._latest: float | None = None  # by the monotonic clock; None between steps
        self._unwanted: Callable[[], bool] = bool

    @property
    def silent_seconds(self) -> float:
        """For how long the step in progress has finished no launch."""
        latest = self._latest
        return 0.0 if latest is None else time.monotonic() - latest

    @contextmanager
    def watching(self, unwanted: Callable[[], bool]) -> Iterator[None]:
        """One step runs within it."""
        self._latest = time.monotonic()
        self._unwanted = unwanted
        try:
            yield
        finally:
            self.clear()

    def clear(self) -> None:
        self._latest = None
        self._unwanted = bool

    def beat(self, may_abandon: bool = True) -> None:
        if self._latest is not None:
            self._latest = time.monotonic()
        if may_abandon and self._unwanted():
            raise StepAbandoned
