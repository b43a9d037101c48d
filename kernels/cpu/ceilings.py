"""Measuring what the processor and its memory can do at best."""

from dataclasses import dataclass

import torch

from specloom.kernels.cpu import abi
from specloom.kernels.cpu.arena import Region
from specloom.kernels.cpu.library import Library
from specloom.kernels.cpu.threads import thread_count

READ_BYTES = 2**30  # far more than any cache


@dataclass(frozen=True)
class Ceilings:
    """Peak rates a second, of all threads together. A rate is 0 where there is no such instruction."""

    bytes_read: float
    float32_operations: float
    bfloat16_operations: float
    int8_operations: float


class Probe:
    """Keeps its buffer, so that a benchmark can measure again between its own runs."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._data = Region.of(READ_BYTES).take(READ_BYTES).view(torch.float32).fill_(2.0**-30)

    def measure(self) -> Ceilings:
        bytes_read = self.bytes_read()
        operations = [max(self._rate(kind) for _ in range(2)) for kind in ("float32", "bfloat16", "int8")]
        return Ceilings(bytes_read, *operations)

    def bytes_read(self) -> float:
        """Memory delivers most at some number of parallel streams, which depends on the machine."""
        return max(self._rate("read", streams) for streams in (1, 2, 4, 8))

    def _rate(self, kind: str, streams: int = 1) -> float:
        number = abi.ENUMS["Ceiling"].index(kind)
        return self._library.ceiling(number, thread_count(), self._data.data_ptr(), self._data.nbytes, streams)
