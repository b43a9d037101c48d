"""When a search should give up."""

import os

STALL_FRACTION = 1 / 6  # of the time, that may pass on one case with nothing put right
NO_BLOCK_SECONDS = 20  # the imports before them and the report after may take twice as long again


def processor_time() -> float:
    """Seconds used by this process and the fuzzer's workers. Wall time would cut the search short on a busy machine."""
    return sum(os.times()[:4])


class Clock:
    def __init__(self, seconds: float) -> None:
        self._start = processor_time()
        self._deadline = self._start + seconds
        self._patience = seconds * STALL_FRACTION
        self.note_progress()

    def note_progress(self) -> None:
        self._last_progress = processor_time()

    def note_no_block(self) -> None:
        """No draft can pass, so only a little longer is spent on the rest of the spec."""
        self._deadline = min(self._deadline, self._start + NO_BLOCK_SECONDS)

    @property
    def spent(self) -> bool:
        """Whether the whole search should stop."""
        return processor_time() > self._deadline

    @property
    def expired(self) -> bool:
        """Whether the work on one case should stop, so that a poor start leaves some time for the next."""
        return self.spent or processor_time() > self._last_progress + self._patience
