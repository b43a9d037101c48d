"""Measuring what the processor and its memory can do at best."""

from dataclasses import dataclass

import torch

from specloom.kernels.cpu.arena import Region
from specloom.kernels.cpu.library import Library
from specloom.kernels.cpu.threads import thread_count

READ_BYTES = 2**30  # far more than any cache


@dataclass(frozen=True)
class Ceilings:
    """Each is for all threads together, a second. It is 0 where there is no such instruction."""

    bytes_read: float
    float32_operations: float
    bfloat16_operations: float
    int8_operations: float


class Probe:
    """Holds its buffer, so that it can take turns with what it is the yardstick for."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._data = Region.of(READ_BYTES).take(READ_BYTES).view(torch.float32).fill_(2.0**-30)

    def measure(self) -> Ceilings:
        def best(kind: int, *streams: int) -> float:
            data = self._data
            threads = thread_count()
            return max(self._library.ceiling(kind, threads, data.data_ptr(), data.nbytes, count) for count in streams)

        return Ceilings(best(0, 1, 2, 4), best(1, 1, 1), best(2, 1, 1), best(3, 1, 1))
