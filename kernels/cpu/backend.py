"""Lowers a list of operations to calls of the native kernels."""

import os
from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from specloom.errors import ResourceError
from specloom.kernels.backend import LONGEST_CPU_LAUNCH, Backend, Encoded, Launch, cut, multiply_adds
from specloom.kernels.cpu import library
from specloom.kernels.cpu.arena import Arena
from specloom.kernels.cpu.panels import Panels
from specloom.kernels.cpu.records import TYPES, Declined, Records
from specloom.kernels.cpu.threads import Census, thread_count
from specloom.kernels.layouts import Layout
from specloom.kernels.ops import Op
from specloom.kernels.schemes import Scheme


class CpuBackend(Backend):
    name = "cpu"
    encodes = True
    longest_launch = LONGEST_CPU_LAUNCH
    grain = 10_000  # cycles, roughly: an operation gets one more thread for each

    def __init__(self, isa: str | None = None) -> None:
        available = library.instruction_sets()
        if not available:
            raise ResourceError(
                "the native CPU kernels were not built. Install a C++ compiler, then reinstall specloom."
            )
        self.isa = isa or os.environ.get("SPECLOOM_CPU_ISA") or available[0]
        if self.isa not in available:
            raise ResourceError(
                f'this machine cannot run the instruction set "{self.isa}", or its kernels were not built. '
                f"Set SPECLOOM_CPU_ISA to one of {', '.join(available)}, or unset it."
            )
        self.library = library.load(self.isa)
        self._arena = Arena()

    def allocate(self, count: int, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Layout:
        if dtype not in TYPES or device.type not in ("cpu", "meta"):
            return super().allocate(count, rows, columns, dtype, device)
        return Panels((count, rows, columns), dtype, None, device, self.library, self._arena)

    def allocate_packed(
        self, count: int, rows: int, columns: int, scheme: Scheme, dtype: torch.dtype, device: torch.device
    ) -> Layout:
        if dtype not in TYPES or device.type not in ("cpu", "meta"):
            return super().allocate_packed(count, rows, columns, scheme, dtype, device)
        return Panels((count, rows, columns), dtype, scheme, device, self.library, self._arena)

    def declines(self, op: Op) -> str | None:
        try:
            Records([op])
        except Declined as reason:
            return str(reason)
        return None

    def encode(self, ops: Sequence[Op]) -> Encoded | None:
        try:
            records = Records(ops)
        except Declined:
            return None
        if records.on_meta:
            return None
        words = np.frombuffer(records.words(), np.int64)
        starts = [0]
        for _ in ops[1:]:  # a record is its kind, the bytes of its fields, and the fields
            starts.append(starts[-1] + 2 + int(words[starts[-1] + 1]) // 8)
        return Encoded(words, starts, np.array([multiply_adds(op) for op in ops], np.int64))

    def lower_encoded(self, encoded: Encoded) -> list[Launch]:
        words = array("q", encoded.words.tobytes())
        starts = [*encoded.starts, len(words)]
        parts = cut(encoded.work.tolist(), self.longest_launch)
        return [
            partial(self._run, words[starts[part.start] : starts[part.stop]], part.stop - part.start) for part in parts
        ]

    def _run(self, words: "array[int]", count: int) -> None:
        self.library.run(words, count, thread_count(), self.grain)

    def lower(self, ops: Sequence[Op]) -> Launch:
        records = Records(ops)
        words = records.words()
        on_meta = records.on_meta
        kept = list(ops)  # the records hold bare addresses, so the launch must keep the buffers alive

        def launch() -> None:
            if on_meta:
                raise ValueError("operations on the meta device cannot be run")
            self._run(words, len(kept))

        return launch

    def seconds(self, ops: Sequence[Op]) -> list[float]:
        """Runs the operations in one launch, and gives the time of each."""
        times = array("d", bytes(8 * len(ops)))
        self.library.run(Records(ops).words(), len(ops), thread_count(), self.grain, times.buffer_info()[0])
        return list(times)

    def census(self, ops: Sequence[Op], threads: int) -> Census:
        """Divides the operations as `threads` threads would, and runs them on one."""
        found = array("d", bytes(8 * 5))
        self.library.run(Records(ops).words(), len(ops), threads, self.grain, census=found.buffer_info()[0])
        seconds, parallel, longest_shares, loops, tasks = found
        serial = seconds - parallel
        return Census(threads, int(loops), int(tasks), seconds, serial, serial + longest_shares)
