"""Finding and calling the compiled kernels: one plain shared library for each instruction set."""

import ctypes
from array import array
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

from specloom.errors import ResourceError
from specloom.kernels.cpu import abi

_BAD_INDEX = abi.ENUMS["Status"].index("bad_index")
_MESSAGE_BYTES = 256
_NO_THREAD = b"a thread could not be started; set OMP_NUM_THREADS to a smaller number"
_Callback = ctypes.CFUNCTYPE(None)


def _path(isa: str) -> Path:
    return Path(__file__).with_name(f"_native_{isa}.abi3.so")


class Library:
    def __init__(self, path: Path) -> None:
        self._handle = ctypes.CDLL(str(path))  # calls through it release the GIL
        size = ctypes.c_int64
        number = ctypes.c_int
        address = ctypes.c_void_p
        self._handle.specloom_run.argtypes = [address, size, number, size, address, address, ctypes.c_char_p, size]
        self.write_rows = self._handle.specloom_write_rows
        self.write_rows.argtypes = [address, size, size, size, address, size]
        self.ceiling = self._handle.specloom_ceiling
        self.ceiling.argtypes = [number, number, address, size, number]
        self.ceiling.restype = ctypes.c_double

    def other_sets(self) -> list[str]:
        """The instruction sets that this machine runs, worst first. Only the portable library answers."""
        self._handle.specloom_instruction_sets.restype = ctypes.c_char_p
        return str(self._handle.specloom_instruction_sets().decode()).split()

    @cached_property
    def repack(self) -> Callable[..., None]:
        """Converts GGUF's blocks to packed rows. Only the portable library has it."""
        function = self._handle.specloom_repack
        size = ctypes.c_int64
        address = ctypes.c_void_p
        function.argtypes = [ctypes.c_int, address, size, size, address, size, address]
        function.restype = None
        return function

    def run(
        self,
        records: "array[int]",
        count: int,
        threads: int,
        grain: int,
        seconds: int | None = None,
        census: int | None = None,
    ) -> None:
        """`seconds` is the address of a double for each operation, and `census` that of a struct Census."""
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        address, _ = records.buffer_info()
        status = self._handle.specloom_run(address, count, threads, grain, seconds, census, message, _MESSAGE_BYTES)
        raise_for(status, message.value)

    def call_on_threads(self, callback: Callable[[], None], threads: int) -> None:
        """Once on each of up to `threads` threads of the kernels' pool, the caller among them. It must not raise."""
        raise_for(self._handle.specloom_call_on_threads(_Callback(callback), threads), _NO_THREAD)

    def touch(self, address: int, size: int, threads: int) -> None:
        """Each thread writes first to its share of these zeroed bytes, so that the system places them near it."""
        raise_for(self._handle.specloom_touch(ctypes.c_void_p(address), ctypes.c_int64(size), threads), _NO_THREAD)


def raise_for(status: int, message: bytes) -> None:
    if status:
        raise (IndexError if status == _BAD_INDEX else ResourceError)(message.decode())


@cache
def load(isa: str) -> Library:
    return Library(_path(isa))


def instruction_sets() -> list[str]:
    """Those that were built and that this machine runs, best first."""
    try:
        others = load("portable").other_sets()
    except (OSError, AttributeError):  # not built, or built for another system or from other sources
        return []
    return [isa for isa in reversed(["portable", *others]) if _path(isa).exists()]
